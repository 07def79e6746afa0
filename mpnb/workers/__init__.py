"""What every kind of worker has in common, from its start-up data to its exit.

`mpnb.start` makes the process. A worker's *kind* is "process", "pool", "executor", "loader", "rank"
(of a `launch`) or "helper" (a manager, or a launch's agent).

    in_kernel/      the kernel's record of each worker, and `mpnb.why`
    in_worker/      the worker's own start-up and exit
    group           workers that start together and are given the same things
    messages        what the kernel, the template, spares and workers say outside of tasks
    environment     a worker's environment variables, resource limits and numbers of threads
    thread_counts   the numbers of threads that the notebook has chosen
    seeds           a worker's seeds for the global random generators
    outcomes        a task's result or exception, pickled and unpickled
    inputs          a task's input as short text
    dumps           the file in which a worker's stack is written
    crash           why a worker died, in words, and the last failure
"""
