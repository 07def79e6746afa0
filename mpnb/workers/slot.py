"""A few shared bytes in which a worker says what it is doing, for next to nothing."""

from __future__ import annotations

import ctypes

from mpnb.system import Handle, create_memory, map_memory

STARTING, IDLE, BUSY = range(3)


class Slot(ctypes.Structure):
    _fields_ = (
        # Written by the worker.
        ("state", ctypes.c_int64),
        ("done", ctypes.c_int64),
        ("taken", ctypes.c_int64),  # The number of the last task that it began.
        ("since", ctypes.c_double),
        ("busy_seconds", ctypes.c_double),
        ("finished", ctypes.c_int64),  # It got to the end of its code, so it did not crash.
        ("exit_code", ctypes.c_int64),
        ("paused", ctypes.c_int64),  # At a debugger's prompt: it is neither stalled nor timed.
        ("sample", ctypes.c_char * 128),
        # Written by its parent.
        ("revoked", ctypes.c_int64),  # Begin no more tasks of batches up to this one.
        ("interrupted", ctypes.c_int64),  # Stop the running task if it is of this batch.
        ("closing", ctypes.c_int64),
    )


def create() -> tuple[Slot, Handle]:
    handle = create_memory(ctypes.sizeof(Slot))
    return attach(handle), handle


def attach(handle: Handle) -> Slot:
    return Slot.from_buffer(map_memory(handle, ctypes.sizeof(Slot)))
