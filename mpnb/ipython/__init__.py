"""The IPython extension: its life, its settings, its magics, and what it learns from each cell."""
