"""Runs pools, executors and joblib calls on a Dask cluster: `mpnb.cluster` and `%%cluster`.

A worker on a cluster is an ordinary mpnb worker, and the kernel treats it as one. It has a
dispatcher, asks for globals, and is shown, timed and stopped by the same code as a local worker.
What differs is that its channels, its output and its slot reach the kernel through Dask:

    KERNEL                              :  DASK'S WORKER PROCESS      :  ITS CHILD
                                        :                             :
    dispatcher -- RemoteWorker -- Machine ===== Agent -- HostedWorker ---- the mpnb worker
        |                            (calls to an actor)      |       :
        +------ submits a turn ---> Dask's scheduler ---> `take_turn` :

Here a *machine* is one of Dask's workers, and it has a place for one mpnb worker per thread. Dask's
own process runs none of the user's code, so a crash or a timeout there costs one item.

Dask decides when work runs. A worker is given items only during a *turn*: a Dask task that holds
one of that machine's threads. A turn ends when the worker is idle or has had a few seconds, so
Dask's other users get their share. The items themselves stay in the pool's queue until a worker has
a turn. That is how they can go to whichever machine is free, be taken back from behind a slow one,
or be handed over to the kernel.

Dask also decides when it is all over: it drops the actor when its client goes, however that
happens, and the agent then ends its workers and removes its files.

    protocol                the messages between a `Machine` and its `Agent`
    packages                what is installed, on either side

    in_kernel/block         `mpnb.cluster`
    in_kernel/membership    an open block, with the cluster's machines as they come and go
    in_kernel/checks        whether a machine has the right Python, mpnb and packages
    in_kernel/machine       the link to one agent
    in_kernel/shipping      gets large data to each machine once
    in_kernel/process       stand-ins for a worker's process, channels and output
    in_kernel/worker        starts a worker there, and is the kernel's record of it
    in_kernel/turns         asks Dask for a thread, and gives it back
    in_kernel/backlog       tells an adaptive cluster how much work is waiting
    in_kernel/scheduler     a pool's scheduler and dispatchers for such workers

    in_dask/agent           the actor, and the turn's task
    in_dask/hosted          one worker's process, with the threads that read it
"""
