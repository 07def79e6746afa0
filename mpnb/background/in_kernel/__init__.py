"""The kernel's side of a background cell."""
