"""What a dispatcher and its worker send each other.

The worker begins with the outcome of its initializer. Then, for each task of each `Batch`, it
sends an outcome, or says that the task was skipped. An empty message tells it to leave.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from mpnb.state.receiver import Manifest

LEAVE = b""
_SKIPPED = b"-"  # No pickle begins so.


class Initializer(NamedTuple):
    function: Callable[..., object] | None
    arguments: tuple[Any, ...]


class Batch(NamedTuple):
    number: int
    first_task: int  # The others' numbers follow on from it.
    manifest: Manifest | None  # None if it is the same as the last batch's.
    heads: list[bytes | None]  # Each task's, as in its `Payload`.
    data: list[bytes]


def skipped(task: int) -> bytes:
    """It was not begun, because the dispatcher took it back."""
    return _SKIPPED + b"%d" % task


def skipped_task(reply: bytes) -> int | None:
    return int(reply[1:]) if reply[:1] == _SKIPPED else None
