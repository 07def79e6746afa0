"""The notebook's side of a cluster. The package above has the map."""
