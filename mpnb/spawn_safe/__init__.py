"""`%%spawn_safe`. The magic itself is in `mpnb.ipython`.

cell_modules   in the kernel: which cells are modules, and what workers must run for them
module_text    a module's file
replay         in a worker: runs a cell's definitions, or all of a `--setup` cell
"""
