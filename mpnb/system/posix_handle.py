"""Implements `Handle` on Linux and macOS, as the owner of a file descriptor."""

from __future__ import annotations

import os
import resource
import select
import weakref
from collections.abc import Iterable

from mpnb.base import log
from mpnb.system.owner import Owner

# The handles that a forked child closes at once. Each leaves the set when it is collected.
_closed_by_fork: weakref.WeakSet[Handle] = weakref.WeakSet()


class Handle(Owner):
    """Owns a descriptor. A forked child loses it, or its copy would hide an end of file."""

    _release = os.close

    def __init__(self, value: int, *, survives_fork: bool = False) -> None:
        self.value = value
        if not survives_fork:
            _closed_by_fork.add(self)
        if value > 128:
            _make_room(value)

    @classmethod
    def duplicate(cls, value: int) -> Handle:
        return cls(os.dup(value))

    def keep_through_fork(self, keep: bool = True) -> None:
        if keep:
            _closed_by_fork.discard(self)
        else:
            _closed_by_fork.add(self)


def _close_after_fork() -> None:
    for handle in list(_closed_by_fork):
        handle.close()


os.register_at_fork(after_in_child=_close_after_fork)


def _make_room(descriptor: int) -> None:
    """Raise the soft limit on open files before mpnb's own descriptors use it up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != hard and 0 < soft < descriptor * 2:
        with log.ignoring(ValueError, OSError, doing="raising the limit on descriptors"):
            wanted = max(soft * 2, descriptor * 2)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % 2**63), hard))


def wait_readable(handles: Iterable[Handle], timeout: float) -> bool:
    poller = select.poll()
    for handle in handles:
        if (value := handle.value) >= 0:
            poller.register(value, select.POLLIN)
    return bool(poller.poll(timeout * 1000))
