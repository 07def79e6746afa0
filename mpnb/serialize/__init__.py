"""How values are pickled for another process."""
