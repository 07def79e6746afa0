"""The kernel's side of a pool or an executor, in the order in which a task meets it.

pool, executor   put the stock classes on top of a scheduler
stock_pool       watches a `Pool` subclass that keeps queues of its own
scheduler        owns the parts below; starts, interrupts and ends the workers
placement        chooses between this machine and a cluster
jobs             `Job` and `Task`
submitter        pickles tasks and queues them
restoring        leaves out the items that a checkpoint has saved
task_queue       holds the tasks that have not finished
dispatcher       one thread for each worker, which sends it tasks and reads the replies
settling         counts and delivers the items that finish or fail
losses           handles a worker that times out or dies in an item
unheard          prints a crash or a timeout that no one asks about
progress         how far each job is, for the dashboard
"""
