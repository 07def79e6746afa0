"""Count, in the kernel, the tensors that were sent to and from workers.

The record is bounded in size. A row that is dropped from it is added to a total.
"""

from __future__ import annotations

import os
import sys
import threading
from typing import Literal, NamedTuple

MAX_ROWS = 1000  # Of CPU tensors, and as many again of device tensors.
_MAX_ROWS_PER_PATH = 8  # Batches of varying length must not push out all other paths.
_MAX_CUT_OWNERS = 100

Direction = Literal["to_worker", "from_worker"]


class Crossing(NamedTuple):
    """One tensor's transfer to or from a worker."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    direction: Direction
    source_device: str
    target_device: str
    transport: str
    owner: str  # The name that the path starts with.


class Cut(NamedTuple):
    """The total of one owner's crossings whose rows were dropped to keep the table small."""

    owner: str
    direction: Direction
    count: int  # type: ignore[assignment]
    bytes: int


class _Table:
    """Counts how often each tensor has crossed, by path, oldest first."""

    def __init__(self) -> None:
        self.paths: dict[tuple[str, Direction], dict[Crossing, int]] = {}
        self._rows = 0

    def add(self, crossing: Crossing) -> None:
        key = crossing.path, crossing.direction
        counts = self.paths.setdefault(key, {})
        if crossing not in counts:
            self._rows += 1
        counts[crossing] = counts.get(crossing, 0) + 1
        if len(counts) > _MAX_ROWS_PER_PATH:
            self._cut_oldest(key)
        elif self._rows > MAX_ROWS:
            self._cut_oldest(next(iter(self.paths)))

    def _cut_oldest(self, key: tuple[str, Direction]) -> None:
        """Drop this path's oldest row, and add its count and bytes to its owner's total."""
        counts = self.paths[key]
        crossing = next(iter(counts))
        count = counts.pop(crossing)
        self._rows -= 1
        if not counts:
            del self.paths[key]
        whose = crossing.owner, crossing.direction
        if whose not in _cut and len(_cut) >= _MAX_CUT_OWNERS:
            whose = "…", crossing.direction
        total = _cut.get(whose, Cut(*whose, 0, 0))
        _cut[whose] = Cut(*whose, total.count + count, total.bytes + count * crossing.bytes)


# The crossings of CPU tensors, those of device tensors, and the totals of the rows that either
# table has dropped. All are bounded, and nothing clears them.
_on_host, _on_device = _Table(), _Table()
_cut: dict[tuple[str, Direction], Cut] = {}
_lock = threading.RLock()


def record(crossing: Crossing) -> None:
    """Count one transfer of a tensor."""
    with _lock:
        is_on_host = crossing.source_device == crossing.target_device == "cpu"
        (_on_host if is_on_host else _on_device).add(crossing)


def rows() -> list[tuple[Crossing, int]]:
    """Return each recorded crossing with the number of times that it has happened."""
    with _lock:
        paths = [*_on_device.paths.values(), *_on_host.paths.values()]
        return [row for counts in paths for row in counts.items()]


def cuts() -> list[Cut]:
    """Return the totals of the rows that have been dropped."""
    return list(_cut.values())


def _renew_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it does not exist."""
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_lock)
