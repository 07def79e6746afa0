"""Acts on running workers: `%mpnb stacks`, `%mpnb stop`, and failing one item."""

from __future__ import annotations

import time

from mpnb.channel.slot import IDLE
from mpnb.monitor.gauges import gauge
from mpnb.output.prompts import console
from mpnb.pools.in_kernel.scheduler import schedulers
from mpnb.waits import stopping
from mpnb.workers.in_kernel.worker import Worker, end_all, living


def _workers() -> list[Worker]:
    return [worker for worker in list(living.values()) if worker.kind != "helper"]


def _stuck_first(worker: Worker) -> tuple[bool, bool, float]:
    """Order workers: stalled ones, then busy ones from the longest at work, then idle ones."""
    return not gauge(worker).is_stalled, worker.slot.state == IDLE, worker.slot.since


def stacks() -> str:
    """Describe where every worker is now. Those at the same place are listed together."""
    workers = sorted(_workers(), key=_stuck_first)
    for worker in workers:
        worker.ask_for_stack()
    deadline = time.monotonic() + 1
    by_stack: dict[str, list[str]] = {}
    for worker in workers:
        is_idle = worker.slot.state == IDLE and worker.kind != "process"
        stack = "  idle" if is_idle else worker.stack(deadline) or "  starting, or not answering"
        doing = f", {text}" if (text := worker.input) else ""
        by_stack.setdefault(stack, []).append(
            f"{worker.name} ({worker.process}, {worker.title}{doing})"
        )
    parts = ["\n".join([*names, stack]) for stack, names in by_stack.items()]
    return "\n\n".join(parts) or "No workers are running."


def fail_item(worker: int, item: str) -> bool:
    """Fail the item that a snapshot showed, and replace its worker. False if it has moved on."""
    for scheduler in list(schedulers):
        for dispatcher in scheduler.dispatchers:
            candidate = dispatcher.worker
            if candidate and candidate.id == worker:
                return dispatcher.fail_item(item)
    return False


def stop() -> int:
    """End every worker. Whoever waits for one gets an error. Returns how many there were."""
    workers = _workers()
    if workers or any(scheduler.is_busy for scheduler in list(schedulers)):
        stopping.note_stop()
    for worker in workers:
        worker.ended_by = worker.ended_by or "stop"
    console.interrupt()  # Or the next worker at a breakpoint would open its prompt.
    for scheduler in list(schedulers):
        scheduler.stop()
    end_all(workers, "stop", patience=0.5)
    stopping.wake()
    return len(workers)
