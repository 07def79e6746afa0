"""`Pool` and `ProcessPoolExecutor`. docs/contributing.md follows a task through these files.

pool, executor      the stock classes, put on top of a scheduler
stock_pool          a `Pool` subclass that keeps queues of its own
jobs, task_queue    the work, and the part of it that has not finished
progress, partial   how far each job is; what a failed `map` had finished
items, settling     running a task's items; what becomes of those that finish or fail
losses, unheard     a worker that times out or dies in an item; errors that no one asks for
submitter           pickles tasks and queues them
scheduler           starts, interrupts and ends the workers
dispatcher          one worker's thread in the kernel
protocol            what that thread and the worker say
worker_loop         the worker's side
"""
