"""Makes the snapshot that feeds `mpnb.status()`, the text table, the widget and the sidebar."""

from __future__ import annotations

import time
from typing import cast

import mpnb
from mpnb.base import crossings, journal
from mpnb.base.start_methods import start_method
from mpnb.channel.slot import BUSY
from mpnb.fallback import switch
from mpnb.monitor import gauges, job_rows, schema
from mpnb.serialize import blocks
from mpnb.start.in_kernel.warm import warm
from mpnb.system import machine
from mpnb.system.janitor import janitor
from mpnb.workers.in_kernel.worker import Worker, history, living

# Indexed by a slot's `state`.
_STATES: tuple[schema.WorkerState, ...] = ("starting", "idle", "busy")


def _state(worker: Worker) -> schema.WorkerState:
    if worker.exit_code is not None:
        has_died = (worker.report and not worker.has_raised) or worker.start_error
        return "crashed" if has_died else "exited"
    state: int = worker.slot.state
    if state == BUSY and gauges.gauge(worker).is_stalled:
        return "stalled"
    return _STATES[state]


def _describe(worker: Worker, gpu_memory: dict[int, int]) -> schema.Worker:
    state, slot = _state(worker), worker.slot
    alive, working = worker.exit_code is None, state in ("busy", "stalled")
    gauge, running = gauges.gauge(worker), worker.running() if working else None
    return {
        "id": worker.id,
        "pid": worker.pid,
        "host": worker.host,
        "name": worker.name,
        "kind": worker.kind,
        "group": worker.title,
        "cell": worker.cell,
        "job": worker.job,
        "state": state,
        "at_breakpoint": alive and bool(slot.paused),
        "task": worker.task,
        "sample": worker.sample if working or state == "crashed" else None,
        "input": running.input if running else worker.crash.input if worker.crash else None,
        "item": running.item if running else None,
        "busy_seconds": max(0.0, time.time() - slot.since) if working and slot.since else None,
        "item_seconds": max(0.0, time.time() - running.since)
        if running and running.since
        else None,
        "tasks_done": slot.done,
        "cpu_percent": gauge.cpu_percent() if alive else 0.0,
        "memory_bytes": gauge.memory if alive else 0,
        "gpu_memory_bytes": gpu_memory.get(worker.key) if alive else None,
        "exit_code": worker.exit_code,
        "ending": worker.ending,
        "report": worker.report or (str(worker.start_error) if worker.start_error else None),
        "crash": cast(schema.Crash, worker.crash._asdict()) if worker.crash else None,
    }


def _left_running() -> list[str]:
    """Say why work was not handed over, for the groups of workers that are still there."""
    titles = {worker.title for worker in list(living.values())}
    return [text for title, text in switch.left_running.copy().items() if title in titles]


def _tensor(crossing: crossings.Crossing, count: int) -> schema.Tensor:
    return {
        "path": crossing.path,
        "owner": crossing.owner,
        "shape": list(crossing.shape),
        "dtype": crossing.dtype,
        "bytes": crossing.bytes,
        "direction": crossing.direction,
        "source_device": crossing.source_device,
        "target_device": crossing.target_device,
        "transport": crossing.transport,
        "count": count,
    }


def _helpers() -> list[schema.Helper]:
    children = [(ready.role, ready.started.child) for ready in warm.ready]
    if janitors_process := janitor.child:
        children.append(("janitor", janitors_process))
    return [
        {"pid": child.pid, "role": role, "memory_bytes": machine.private_memory(child.pid)}
        for role, child in children
        if child.poll() is None
    ]


def _workers() -> list[Worker]:
    listed = {*living.copy().values(), *history.copy()}
    return sorted((w for w in listed if w.kind != "helper"), key=lambda worker: worker.started)


def states() -> list[schema.WorkerState]:
    """Return each worker's state alone, which takes no reading from the operating system."""
    return [_state(worker) for worker in _workers()]


def jobs() -> list[schema.Job]:
    """Return the jobs alone, without their strips."""
    return job_rows.describe()


def status() -> schema.Snapshot:
    """Return the workers, jobs, tensors and findings, as plain data that JSON can hold."""
    workers = _workers()
    current = [worker for worker in workers if worker.exit_code is None]
    gauges.refresh_memory(current)
    gpu_memory = gauges.gpu_memory_by_pid() if current else {}
    return {
        "version": mpnb.__version__,
        "start_method": start_method(),
        "single_process": switch.is_on(),
        "time": time.time(),
        "workers": [_describe(worker, gpu_memory) for worker in workers],
        "jobs": job_rows.describe(with_strips=True),
        "tensors": [_tensor(*entry) for entry in crossings.rows()],
        "tensors_cut": [cast(schema.CutTensors, cut._asdict()) for cut in crossings.cuts()],
        "findings": [cast(schema.Finding, finding._asdict()) for finding in journal.findings()],
        "helpers": _helpers(),
        "reusable_bytes": blocks.reusable_bytes(),
        "left_running": _left_running(),
    }
