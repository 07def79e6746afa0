"""Record findings, and the tensors that were sent between processes.

A finding is a problem that mpnb has noticed, with advice on how to fix it. It is active until its
cause has gone. A crossing is one tensor's transfer to or from a worker. Both records are bounded in
size, and both are kept in the kernel: a worker passes each new finding on to its parent.
"""

from __future__ import annotations

import itertools
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mpnb.base.errors import message
from mpnb.base.host import Origin, host
from mpnb.base.log import logger
from mpnb.base.messages import Request

MAX_FINDINGS = 100
MAX_CROSSINGS = 1000  # Of CPU tensors, and as many again of device tensors.
_MAX_ROWS_PER_PATH = 8  # Batches of varying length must not push out all other paths.
_MAX_CUT_OWNERS = 100
# These describe the kernel's state rather than one run, and are not looked for a second time.
_LASTING = ("state_not_sent", "stale_value")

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


class Finding(NamedTuple):
    id: int
    code: str
    message: str
    fix: str
    time: float  # When it was last seen.
    active: bool


class ReportFinding(Request[None]):
    """A worker's new finding, sent to its parent because the kernel keeps the journal."""

    code: str
    text: str
    fix: str
    about: object
    show: bool


@dataclass
class _Entry:
    """A finding, with what decides when it stops being active or listed."""

    finding: Finding
    subject: object
    cell: str | None
    dismissed: bool = False

    def retire(self) -> None:
        self.finding = self.finding._replace(active=False)


# By code and by what each is about. An entry leaves only when there are more than `MAX_FINDINGS`.
_findings: dict[tuple[str, object], _Entry] = {}
_ids = itertools.count(1)
# Which cell each run belongs to, as `cell_began` was told.
_cells: weakref.WeakKeyDictionary[Origin, str] = weakref.WeakKeyDictionary()


def finding(
    code: str,
    text: str,
    fix: str,
    *,
    about: object = None,
    subject: object = None,
    origin: Origin | None = None,
    show: bool = True,
) -> int:
    """Record a finding, show it in the cell, and return its id.

    A finding is recorded and shown once for each thing that it is `about`, which by default is its
    text. A worker pickles that. `subject` is what `resolve` knows it by, in this process only.
    `show=False` is for a finding that also reaches
    the user as an exception.
    """
    key = code, text if about is None else about
    cell = _cells.get(origin or host.origin)
    if entry := _findings.get(key):
        if not entry.finding.active:  # The problem had gone, and is back.
            entry.finding = entry.finding._replace(message=text, fix=fix)
            entry.dismissed = False
        entry.finding = entry.finding._replace(time=time.time(), active=True)
        entry.subject, entry.cell = subject, cell
        return entry.finding.id
    entry = _Entry(Finding(next(_ids), code, text, fix, time.time(), True), subject, cell)
    _findings[key] = entry
    logger.debug("Finding %s: %s", code, text)
    if len(_findings) > MAX_FINDINGS:
        # Drop the oldest inactive finding or, if all are active, the oldest.
        oldest, _ = min(_findings.copy().items(), key=lambda item: item[1].finding.active)
        _findings.pop(oldest, None)
    if host.ask:
        host.ask(ReportFinding(code, text, fix, about, show))
    elif show:
        say(message(f"{code}: {text}", to_fix_it=fix), origin)
    return entry.finding.id


def reword(subject: object, text: str) -> None:
    """Change the text of the active findings about `subject`, without showing them again."""
    for entry in list(_findings.values()):
        if entry.subject == subject and entry.finding.active:
            entry.finding = entry.finding._replace(message=text)


def resolve(subject: object, before: float = math.inf) -> None:
    """Make the findings about `subject` inactive, unless they were seen since the time `before`."""
    for entry in list(_findings.values()):
        if subject is not None and entry.subject == subject and entry.finding.time < before:
            entry.retire()


def cell_began(origin: Origin, cell: str) -> Callable[[bool], None]:
    """Note that a cell has started, and return a function to call with whether it succeeded.

    `cell` is the same each time that the cell is run. If this run succeeds, the findings of earlier
    runs that it did not repeat become inactive.
    """
    _cells[origin] = cell
    earlier = [
        (entry, entry.finding)
        for entry in list(_findings.values())
        if entry.cell == cell and entry.finding.code not in _LASTING
    ]

    def ended(succeeded: bool) -> None:
        for entry, was in earlier:
            if succeeded and entry.finding is was:  # Each repeat replaces the tuple.
                entry.retire()

    return ended


def dismiss(ids: list[int]) -> None:
    """Take these findings off the list. One comes back only if it ends and then happens again."""
    for entry in list(_findings.values()):
        if entry.finding.id in ids:
            entry.dismissed = True


def findings() -> list[Finding]:
    return [entry.finding for entry in list(_findings.values()) if not entry.dismissed]


def say(text: str, origin: Origin | None = None) -> None:
    """Print a line from mpnb on the cell's standard error."""
    (origin or host.origin).write("stderr", f"mpnb: {text}\n")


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
        elif self._rows > MAX_CROSSINGS:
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


def record_crossing(crossing: Crossing) -> None:
    """Count one transfer of a tensor."""
    with _lock:
        is_on_host = crossing.source_device == crossing.target_device == "cpu"
        (_on_host if is_on_host else _on_device).add(crossing)


def crossings() -> list[tuple[Crossing, int]]:
    """Return each recorded crossing with the number of times that it has happened."""
    with _lock:
        paths = [*_on_device.paths.values(), *_on_host.paths.values()]
        return [row for counts in paths for row in counts.items()]


def cut_crossings() -> list[Cut]:
    return list(_cut.values())


def _renew_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it does not exist."""
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_lock)
