"""The worker's side of a pool or an executor: `worker_loop` receives tasks and runs them."""
