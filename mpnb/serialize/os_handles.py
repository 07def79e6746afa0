"""Send the operating system's handles with a pickle: locks, pipes, files and shared memory.

Stock multiprocessing hands these over once, and only while it starts a process. Here they travel
beside the bytes, so that they can reach a living worker, and the same bytes can reach several. The
pickle holds only each handle's index in the list that goes with it.
"""

from __future__ import annotations

import glob
import os
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any

from mpnb.base.host import host
from mpnb.base.messages import Request
from mpnb.serialize.calls import Call
from mpnb.system import Handle
from mpnb.system.janitor import janitor

_unpacking = threading.local()  # Its `handles` came with the pickle that this thread is loading.


class Lender:
    """Collects the handles of one pickle.

    multiprocessing's own reducers take it for the `Popen` of a new process, and call its
    `duplicate_for_child` and `DupFd`.
    """

    def __init__(self) -> None:
        self.handles: list[Handle] = []
        self.duplicates: list[Handle] = []  # Those among them that copy the user's own.

    def lend(self, handle: Handle) -> Call:
        """Add a handle, and return a stand-in that arrives as a duplicate of it."""
        self.handles.append(handle)
        return Call(_claim, len(self.handles) - 1)

    def duplicate(self, value: int) -> Handle:
        handle = Handle.duplicate(value)
        self.duplicates.append(handle)
        return handle

    def duplicate_for_child(self, value: int) -> Call:
        """Return a stand-in that arrives as the number of a duplicate of this descriptor."""
        return Call(_detach, self.lend(self.duplicate(value)))

    def DupFd(self, duplicate: Call) -> object:
        """Unwrap the result of `duplicate_for_child`, as the receiver will call `detach` itself."""
        _, (lent,) = duplicate.reduction
        return lent


def _claim(index: int) -> Handle:
    return Handle.duplicate(_unpacking.handles[index].value)


def _detach(handle: Handle) -> int:
    return int(handle.detach())


def with_handles(handles: Sequence[Handle], load: Callable[..., object], *arguments: object) -> Any:
    """Call `load` to unpickle, with the handles that came beside the bytes."""
    outer = getattr(_unpacking, "handles", ())
    _unpacking.handles = handles
    try:
        return load(*arguments)
    finally:
        _unpacking.handles = outer


def lend_once(handle: Handle) -> Call:
    """Return a stand-in for a handle that goes on a queue or a pipe, which carry only bytes.

    The kernel holds the handle until it is claimed, so what a worker sent is still there after the
    worker has gone.
    """
    return Call(_redeem, hold(handle))


class HoldHandle(Request[Any]):
    """Asks the parent to `hold` a handle."""

    handle: Handle

    def answer(self) -> object:
        return hold(self.handle)


def hold(handle: Handle) -> object:
    """Have the kernel hold a handle, and return a ticket that any process can redeem once.

    The ticket is multiprocessing's own.
    """
    if ask := host.ask_here:
        return ask(HoldHandle(handle))
    if sys.platform == "win32":
        return reduction.DupHandle(handle.value, 0xF001F)  # All access to shared memory.
    else:
        from multiprocessing import resource_sharer, util

        janitor.watch(glob.escape(util.get_temp_dir()))  # For the socket that hands it over.
        sharers: Any = resource_sharer
        if (address := sharers._resource_sharer._address) and not os.path.exists(address):
            sharers._resource_sharer = sharers._ResourceSharer()  # A cleaner removed its socket.
        return resource_sharer.DupFd(handle.value)


def _redeem(ticket: Any) -> Handle:
    return Handle(ticket.detach())
