"""Warn when a task is given a thread's queue or lock.

Each worker gets a copy, but whoever passes such an object as an argument means it to be shared.
"""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Iterable
from typing import Any

from mpnb.base import journal
from mpnb.serialize import paths, reducers

# Each such type, with the method of a `Manager` that makes a shared one.
_SHARED_FORM: dict[type, str] = {
    queue.Queue: "Queue",
    type(threading.Lock()): "Lock",
    type(threading.RLock()): "RLock",
    threading.Event: "Event",
    threading.Condition: "Condition",
    threading.BoundedSemaphore: "BoundedSemaphore",
    threading.Semaphore: "Semaphore",
    threading.Barrier: "Barrier",
}
_KINDS = tuple(_SHARED_FORM)
_MAX_BUNDLE = 16


def warn_of_copies(function: object, arguments: Iterable[Any], *, is_remote: bool = False) -> None:
    """Record a finding for each argument that works between threads only.

    A short tuple, list or dict counts as several arguments, since `map` passes only one.
    """
    if type(function) is functools.partial:
        arguments = [*function.args, *function.keywords.values(), *arguments]
        function = function.func
    for argument in arguments:
        kind, parts = type(argument), (argument,)
        if (kind is tuple or kind is list or kind is dict) and len(argument) <= _MAX_BUNDLE:
            parts = argument.values() if kind is dict else argument
        for part in parts:
            if issubclass(type(part), _KINDS) and not reducers.for_type(type(part))[1]:
                _warn(getattr(function, "__name__", "a task"), part, is_remote=is_remote)


def _warn(function: str, value: object, *, is_remote: bool) -> None:
    form = next(name for kind, name in _SHARED_FORM.items() if isinstance(value, kind))
    text = (
        f"A {paths.type_name(value)} given to {function} works between threads only. "
        "Each worker gets a copy, and no other process sees what is done to it."
    )
    if is_remote:  # A manager's objects are refused there.
        fix = "workers on a cluster share nothing, so have each task return what it has to report"
    else:
        fix = f"use multiprocessing.Manager().{form}() instead"
    journal.finding("copied_not_shared", text, fix)
