"""Carries out the fixed set of commands that a front end can send. None of them carries code."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from mpnb import fallback, monitor
from mpnb.base import journal
from mpnb.base.patching import patcher
from mpnb.fallback import switch

Request = dict[str, Any]

_CRASHES = ("worker_crash", "out_of_memory", "shared_memory_full")


def _count(_: Request) -> dict[str, object]:
    """Summarise the workers and the running jobs, which is cheaper than a snapshot.

    A crashed worker is counted only while there is an active finding for a crash.
    """
    states = Counter(monitor.states())
    active = sum(finding.active and finding.code in _CRASHES for finding in journal.findings())
    states["crashed"] = min(states["crashed"], active)
    return {
        "states": dict(+states),  # The plus drops counts of zero.
        "jobs": [job for job in monitor.jobs() if job["state"] == "running"],
        "single_process": switch.is_on(),
        "time": time.time(),
    }


def _single_process(request: Request) -> None:
    # A position rather than a toggle, so that a late or repeated click is harmless.
    on = request.get("on")
    if not isinstance(on, bool):
        raise ValueError("'on' must be true or false")
    fallback.single_process(on)


def _fail_item(request: Request) -> bool:
    worker, item = request.get("worker"), request.get("item")
    if type(worker) is not int or not isinstance(item, str):
        raise ValueError("'worker' and 'item' must be a worker's id and item")
    return monitor.fail_item(worker, item)


def _stop_cell(request: Request) -> bool:
    from mpnb.background.in_kernel import cells

    if type(job := request.get("job")) is not int:
        raise ValueError("'job' must be the id of a background cell's job")
    return cells.stop(job)


def _dismiss(request: Request) -> None:
    ids = request.get("findings")
    if not (isinstance(ids, list) and all(type(each) is int for each in ids)):
        raise ValueError("'findings' must be a list of ids")
    journal.dismiss(ids)


_COMMANDS: dict[str, Callable[[Request], object]] = {
    "status": lambda _: monitor.status(),
    "count": _count,
    "single_process": _single_process,
    "stacks": lambda _: monitor.stacks(),
    "stop": lambda _: monitor.stop(),
    "stop_cell": _stop_cell,
    "fail_item": _fail_item,
    "dismiss": _dismiss,
}


def answer(request: object) -> dict[str, object]:
    """Carry out a request. Gives `{"result": …}` or `{"error": text}`, and never raises."""
    if not isinstance(request, dict):
        return {"error": "A request must be an object with a 'command'."}
    name = request.get("command")
    if not isinstance(name, str) or name not in _COMMANDS:
        return {"error": f"mpnb has no command {name!r}."}
    if not patcher.names():  # A widget outlives the extension, and its switch would do nothing.
        return {"error": "mpnb is not loaded: run %load_ext mpnb.", "unloaded": True}
    try:
        return {"result": _COMMANDS[name](request)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
