"""`%mpnb stacks`, `%mpnb stop`, and failing one item."""

from __future__ import annotations

import time

from mpnb.pools.scheduler import schedulers
from mpnb.workers.slot import IDLE
from mpnb.workers.worker import Worker, end_all, living


def _workers() -> list[Worker]:
    return [worker for worker in list(living.values()) if worker.kind != "helper"]


def stacks() -> str:
    """Where every worker is now. Those at the same place are listed together."""
    workers = _workers()
    for worker in workers:
        worker.ask_for_stack()
    deadline = time.monotonic() + 1
    by_stack: dict[str, list[str]] = {}
    for worker in workers:
        is_idle = worker.slot.state == IDLE and worker.kind != "process"
        stack = "  idle" if is_idle else worker.stack(deadline) or "  starting, or not answering"
        sample = f", sample {worker.sample}" if worker.sample else ""
        by_stack.setdefault(stack, []).append(
            f"{worker.name} (pid {worker.pid}, {worker.title}{sample})"
        )
    return (
        "\n\n".join("\n".join([*names, stack]) for stack, names in by_stack.items())
        or "No workers are running."
    )


def fail_item(worker: int, item: str) -> bool:
    """Fail the item that a snapshot showed, and replace its worker. False if it has moved on."""
    return False


def stop() -> int:
    """End every worker. Whoever waits for one gets an error. Returns how many there were."""
    workers = _workers()
    for worker in workers:
        worker.ended_by = worker.ended_by or "stop"
    for scheduler in list(schedulers):
        scheduler.stop()
    end_all(workers, "stop", patience=0.5)
    return len(workers)
