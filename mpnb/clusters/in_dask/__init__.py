"""What runs in Dask's worker process. It patches nothing, and unpickles none of the user's data."""
