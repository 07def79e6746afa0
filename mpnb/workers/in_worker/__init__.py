"""A worker's own side: `bootstrap` takes it from its start-up data to its exit."""
