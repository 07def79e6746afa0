"""Times mpnb beside its peers, in real kernels: `python -m benchmarks`."""
