"""Brings what a worker prints, displays or asks at a debugger's prompt to the right cell.

A worker cannot use the kernel's sockets, and Jupyter files output under the request that caused it.
So the kernel publishes everything on the worker's behalf, to the `Origin` of the cell that gave the
work, even if another cell is running by then.

    worker                        kernel
    descriptors 1, 2 -- pipes --> Stream, read by the "output" thread --+
                                                                        +--> OutputArea --> Origin
    display.show ---- channel --> Show.answer_for ----------------------+    (one a cell)
    debugger -------- channel --> prompts.Console <--> the cell's input box

Text goes by the descriptors, so what C code prints is caught too. One thread reads every worker's
pipes, and sends their text in batches. Anything else is a message on the worker's channel, answered
in the thread that serves that worker. A worker's own workers write to the same pipes, and it passes
their messages up.

What must always hold:

- A worker's text and displays keep their order. It flushes before it sends a display, and the
  kernel reads its pipes before showing that (`Pump.after_text`). Only a progress bar's redrawing
  and a widget's messages do not wait.
- What has been printed is shown before its cell ends (`Pump.before_cell_ends`), and before the
  worker is pointed at another cell (`Pump.drain`).
- The pipes are always read, so a worker never blocks on a print. `OutputArea` cuts a flood.
- Streams are read, and areas are used, only under the pump's lock.

display     sending displays, clears and progress bars, and the kernel's answer to them
tracebacks  a worker's traceback, with cells' names and without mpnb's frames
debugger    pdb for a task
prompts     whose turn it is at the keyboard
in_kernel/  reading the pipes, and each cell's output
in_worker/  `display`, `get_ipython`, magics and figures for a worker's code
"""
