"""`Pool` and `ProcessPoolExecutor`, with mpnb's scheduler in place of their queues and threads.

A *job* is one call of `map` or `submit`. It is split into *tasks*, each of which is one call or one
chunk of a map. An *item* is one call of the user's function. A *batch* is the tasks that are sent
to a worker in one message. docs/design.md follows a task through these files.

    in_kernel/   submits tasks, takes them to workers, and delivers their results
    in_worker/   the loop that receives tasks and runs them
    protocol     the messages between those two sides
    items        runs a task's items, in a worker or (in single-process mode) in the kernel
    partial      the results that a `map` had when it failed
"""
