"""torch's part. Nothing here is imported until the notebook imports torch.

support             the reducers of models and generators
tensors, storages   how a tensor crosses, and how its memory does
devices             the choice between CUDA IPC and a copy, as pure functions
loaders             a `DataLoader`'s iterator, in the notebook
batches, fetching   its channels; its worker's side, with retries and skipping
kernel_loading      the same loader under the fallback
metering, naming    an epoch as a job; what the user calls a loader and a sample
epochs, persistence findings about a loader
tuning              `%mpnb tune`
launcher            `mpnb.launch`
ranks, stores       one machine's ranks, and where they meet
nodes, agent        a launch across several machines, as the kernel and as torch's agent see it
cluster, numbering  what those two say to each other; which machine is which
"""
