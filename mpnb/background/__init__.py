"""Runs a cell in a worker, and brings its variables back.

A background cell is the one task of an executor with one worker. So it gets the notebook's globals,
its output, its row in the dashboard and its crash report as any task does.

    kernel                                       worker
    `start`: compile the cell, submit it ------> `CellRun`: run it
                                                 choose the variables to return
    the worker's thread unpickles them <-------- `Deliver`, again without any that fail
    the dispatcher ends the job <--------------- the `Report`, or the exception
    between cells, `bind_finished` binds them

What must always hold:

- Variables come back in one pickle, so they still refer to one another.
- They are bound only by a cell's own thread: between cells, or in `%mpnb wait`.
- One value that cannot come back costs no other.

    compiling             a cell's statements as code that can be sent, and the names in them
    protocol              what the worker sends back
    in_kernel/cells       the list of background cells: starting, waiting and binding
    in_kernel/job         one cell's job
    in_kernel/scheduling  its worker, and the handing over of the cell
    in_kernel/output      its output, which is kept in case its cell has not shown it
    in_kernel/reading     which names another cell is about to read
    in_kernel/binding     putting its variables in the notebook
    in_worker/running     running the cell
    in_worker/returns     choosing and sending its variables
"""
