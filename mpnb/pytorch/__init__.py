"""Support for PyTorch: tensors, `DataLoader` workers and `mpnb.launch`.

Nothing here is imported until the notebook imports torch or calls `launch`. The patches that lead
here are in `mpnb.integrations.torch`.

Sending torch's objects, in either direction:
    support         the table of reducers; models, optimisers, generators and operators
    tensors         how a tensor crosses (start here)
    storages        how the memory behind it does
    devices         the choice between CUDA IPC and a copy, as pure functions

Loaders:
    loaders         a `DataLoader`'s iterator, in the kernel (start here)
    context         the multiprocessing context that torch is given for it
    batches         that context's queues, and the worker's end of them
    fetching        reading samples, with retries and skipping; a worker's errors
    kernel_loading  loading in the kernel, under the fallback
    metering        counting and timing an epoch, as a job for the dashboard
    naming          what the user calls a loader and a sample
    epochs          findings from what a loader's epochs cost
    persistence     the finding that persistent workers have an old value
    tuning          `%mpnb tune`

Launching ranks:
    launcher        `mpnb.launch` (start here)
    ranks           one machine's ranks
    stores          the store in which ranks meet, and their environment variables
    nodes           a launch across machines: the kernel's side
    agent           the same, in the helper process that runs torch's elastic agent
    cluster         the messages between those two
    numbering       which machine is which node
"""
