"""What a dispatcher and its worker send each other.

The worker begins with the outcome of its initializer. Then, for each task of each `TaskBatch`, it
sends an outcome, or says that the task was skipped. An empty message tells it to leave.

An outcome that took a while, or is a failure, has a `Heading` before it. So has each of those in
which a long chunk's results are sent ahead. A chunk's last outcome has the results from some
item to the end: at least those that were not sent ahead.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from mpnb.pools.items import FinishedItems
from mpnb.state.receiver import Contents, Manifest

LEAVE = b""
SKIPPED, HEADING = b"-+"  # No pickle begins with either.

NOTABLE = 0.01  # Seconds. An item that takes less has no span of its own.


class Initializer(NamedTuple):
    function: Callable[..., object] | None
    arguments: tuple[Any, ...]


class TaskBatch(NamedTuple):
    number: int
    first_task: int  # The others' numbers follow on from it.
    manifest: Manifest | None  # None if it is the same as the last batch's.
    contents: Contents  # Of its new pickles, those that are not worth a request.
    heads: list[bytes | None]  # Each task's, as in its `Payload`.
    data: list[bytes]  # A long one is empty here, and follows as a message of its own.
    first_item: int  # In the first task, which may have been begun by another worker.
    stops: list[int]  # Where each task's items end.
    names_inputs: bool
    send_after: float  # Seconds of work that make results worth sending ahead.


class Heading(NamedTuple):
    stretch: FinishedItems
    is_ahead: bool


def skipped(task: int) -> bytes:
    """It was not begun, because the dispatcher took it back."""
    return b"-%d" % task


def skipped_task(reply: bytes) -> int:
    return int(reply[1:])


def heading(stretch: FinishedItems, *, is_ahead: bool) -> bytes:
    return b"+" + pickle.dumps((*stretch, is_ahead))


def read_heading(reply: bytes) -> Heading:
    *stretch, is_ahead = pickle.loads(reply[1:])
    return Heading(FinishedItems(*stretch), is_ahead)
