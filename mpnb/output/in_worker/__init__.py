"""What lets a worker's code display things and run magics, as a cell's does.

like_a_cell    sets up `display`, `get_ipython` and `breakpoint` as a worker starts
shell          the worker's IPython shell
forked_kernel  keeps a forked copy of the kernel off the kernel's sockets
figures        matplotlib's backend
"""
