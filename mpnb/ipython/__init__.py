"""The IPython extension: its life, its settings, its magics, and what it learns from each cell.

`activation`, `config`, `early_pools` and `tracking` serve scripts too, so they import no IPython.
"""
