"""The messages between a dispatcher in the kernel and its worker, on their work channel.

The worker begins with the outcome of its initializer. Then, for each task of each `TaskBatch`, it
sends an outcome, or says that the task was skipped and drops the rest of that batch. An empty
message tells it to leave.

An outcome that took a while, or is a failure, has a `ResultHeader` before it. A long chunk sends
some of its results ahead, in outcomes that each have a header too. A chunk's last outcome has the
results from some item to the end: at least those that were not sent ahead.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import NamedTuple

from mpnb.pools.items import FinishedItems
from mpnb.state.receiver import Contents, Manifest

LEAVE = b""
SKIPPED, HEADER = b"-+"  # The first byte of such a reply. No pickle begins with either.

# In seconds. An item that takes less is "quick", and has no span of its own on the dashboard.
NOTABLE = 0.01


class Initializer(NamedTuple):
    function: Callable[..., object] | None
    arguments: tuple[object, ...]


class TaskBatch(NamedTuple):
    """The tasks that a worker is sent in one message, and the globals that they need."""

    number: int
    first_task: int  # The first task's number. The others' numbers follow on from it.
    manifest: Manifest | None  # None if it is the same as the last batch's.
    # Those of the manifest's new pickles that are too small to be worth a request.
    contents: Contents
    heads: list[bytes | None]  # Each task's pickled function, where `data` has only its arguments.
    # Each task's pickle. A long one is empty here, and follows as a message of its own.
    data: list[bytes]
    first_item: int  # Where to begin in the first task, which another worker may have begun.
    stops: list[int]  # Where each task's items end.
    names_inputs: bool  # Whether the worker must describe each input in its slot.
    send_after: float  # Seconds of work that make results worth sending ahead.
    cell: int  # Differs for each run of a cell that gives work.


class ResultHeader(NamedTuple):
    """Says which items the next outcome is about, and when they ran."""

    finished: FinishedItems
    is_ahead: bool  # The outcome has results that are sent ahead, so the task goes on.


def skipped(task: int) -> bytes:
    """Return the reply for a task that was not begun, because the dispatcher took it back."""
    return b"-%d" % task


def skipped_task(reply: bytes) -> int:
    return int(reply[1:])


def header(finished: FinishedItems, *, is_ahead: bool) -> bytes:
    return b"+" + pickle.dumps((*finished, is_ahead))


def read_header(reply: bytes) -> ResultHeader:
    *fields, is_ahead = pickle.loads(reply[1:])
    return ResultHeader(FinishedItems(*fields), is_ahead)
