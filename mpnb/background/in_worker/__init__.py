"""The worker's side of a background cell."""
