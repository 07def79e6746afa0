"""`%%spawn_safe`: makes a cell a module, and has workers run the code that a copy cannot replace.

Workers run such a cell's imports and definitions again, and all of it with `--setup`. A value
of such a cell that cannot be copied is made in each worker from its *recipe*: the assignment that
made it. The magic itself is in `mpnb.ipython`.

In the kernel:
    cell_modules     which cells are modules, and what workers must run for them
    module_text      writes the text of a module's file

On both sides:
    replay           runs a cell's statements in a worker; the object that `import NAME` gives
    guarded_script   the recipe for a variable of a script that has a main guard
"""
