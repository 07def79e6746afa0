"""A few bytes of shared memory in which a worker shows its parent what it is doing.

Both sides read and write the fields directly, which costs next to nothing beside a message.
"""

from __future__ import annotations

import ctypes
import time

from mpnb.system import Handle, create_memory, map_memory

STARTING, IDLE, BUSY = range(3)
NO_ITEM = -1
_TEXT = 256


class Slot(ctypes.Structure):
    """The status of one worker."""

    _fields_ = (
        # Written by the worker.
        ("state", ctypes.c_int64),
        ("done", ctypes.c_int64),
        ("taken", ctypes.c_int64),  # The number of the last task that it began.
        ("since", ctypes.c_double),
        ("item", ctypes.c_int64),  # Where the running item is in that task, or `NO_ITEM`.
        ("item_since", ctypes.c_double),  # Or the start of the few quick ones before it.
        ("input", ctypes.c_char * _TEXT),  # Empty where its parent can tell what it is.
        ("busy_seconds", ctypes.c_double),
        ("cpu_at_start", ctypes.c_double),
        ("cpu_to_start", ctypes.c_double),  # A loader's, until it could take a batch.
        ("cpu_between", ctypes.c_double),  # And since, on anything but loading.
        ("finished", ctypes.c_int64),  # It got to the end of its code, so it did not crash.
        ("exit_code", ctypes.c_int64),
        ("paused", ctypes.c_int64),  # At a debugger's prompt: it is neither stalled nor timed.
        ("sample", ctypes.c_char * 128),  # The key of the sample that a loader is fetching.
        # Written by its parent.
        ("revoked", ctypes.c_int64),  # Begin no more tasks of batches up to this one.
        ("interrupted", ctypes.c_int64),  # Stop the running task if it is of this batch.
        ("closing", ctypes.c_int64),  # A loader's worker is to stop loading.
    )


def encode(text: str) -> bytes:
    """Encode text for the `input` field, cut to fit."""
    return text.encode(errors="backslashreplace")[: _TEXT - 1]


def create() -> tuple[Slot, Handle]:
    """In the parent: make a slot, and the handle from which the worker attaches to it."""
    handle = create_memory(ctypes.sizeof(Slot))
    slot = _map(handle)
    slot.item = NO_ITEM
    return slot, handle


def attach(handle: Handle) -> Slot:
    """In the worker: map the slot that its parent has made."""
    slot = _map(handle)
    slot.cpu_at_start = time.process_time()
    return slot


def _map(handle: Handle) -> Slot:
    return Slot.from_buffer(map_memory(handle, ctypes.sizeof(Slot)))
