"""The IPython extension: loading it, its options and magics, and what it learns from each cell.

All of it runs in the kernel.

    extension     `%load_ext` and `%unload_ext`
    activation    turning mpnb on, as far as that is the same for a shell and for a script
    config        `%config Mpnb`
    early_pools   the warning about pools that were made before mpnb was loaded
    tracking      follows the shell from cell to cell
    runtime       what it does for workers at each cell, once there may be any
    numbering     which cell each of the shell's file names stands for
    origins       writes to the output area of a given cell
    magics        `%mpnb` and the cell magics
    commands      what `%mpnb` does
    long_runs     what `%%background` and `%%checkpoint` do
    completion    tab completion for `%mpnb`
    spawn_safe    the arguments of `%%spawn_safe`, and the writing of its module
    breakpoints   the input box for a task's debugger, and `breakpoint()` in single-process mode
    post_mortem   shorter tracebacks, and `%mpnb debug`

`activation`, `config`, `early_pools`, `long_runs`, `runtime` and `tracking` serve scripts too, so
they import no IPython.
"""
