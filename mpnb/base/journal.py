"""Findings, and the tensors that were sent. Both are bounded, and both are kept in the kernel."""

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
_MAX_LAYOUTS = 8  # Of one path. Batches of varying length must not push out all else.
_MAX_CUT_OWNERS = 100
# These describe the kernel's state rather than one run, and are not looked for a second time.
_LASTING = ("state_not_sent", "stale_value")

Direction = Literal["to_worker", "from_worker"]


class Crossing(NamedTuple):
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
    """The crossings of one owner's tensors that have no row."""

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
    """The kernel keeps the journal."""

    code: str
    text: str
    fix: str
    about: object
    show: bool


@dataclass
class _Entry:
    finding: Finding
    subject: object
    cell: str | None
    dismissed: bool = False

    def retire(self) -> None:
        self.finding = self.finding._replace(active=False)


_findings: dict[tuple[str, object], _Entry] = {}
_ids = itertools.count(1)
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
    """Record a finding, once for each thing it is `about`, and show it in the cell.

    `show=False` is for a finding that also reaches the user as an exception. `subject` is what
    `resolve` knows it by. Returns its id.
    """
    key = code, text if about is None else about
    cell = _cells.get(origin or host.origin)
    if entry := _findings.get(key):
        if not entry.finding.active:  # It is back.
            entry.finding, entry.dismissed = entry.finding._replace(message=text, fix=fix), False
        entry.finding = entry.finding._replace(time=time.time(), active=True)
        entry.subject, entry.cell = subject, cell
        return entry.finding.id
    entry = _Entry(Finding(next(_ids), code, text, fix, time.time(), True), subject, cell)
    _findings[key] = entry
    logger.debug("Finding %s: %s", code, text)
    if len(_findings) > MAX_FINDINGS:
        oldest, _ = min(_findings.copy().items(), key=lambda item: item[1].finding.active)
        _findings.pop(oldest, None)
    if host.ask:
        host.ask(ReportFinding(code, text, fix, about, show))
    elif show:
        say(message(f"{code}: {text}", to_fix_it=fix), origin)
    return entry.finding.id


def resolve(subject: object, before: float = math.inf) -> None:
    """The findings about `subject` stop being active, unless they were seen since `before`."""
    for entry in list(_findings.values()):
        if subject is not None and entry.subject == subject and entry.finding.time < before:
            entry.retire()


def cell_began(origin: Origin, cell: str) -> Callable[[bool], None]:
    """`cell` is the same each time that the cell is run. Tell the result whether it succeeded:
    what an earlier run gave, and this one did not, then stops being active."""
    _cells[origin] = cell
    earlier = [
        (entry, entry.finding)
        for entry in list(_findings.values())
        if entry.cell == cell and entry.finding.code not in _LASTING
    ]

    def ended(succeeded: bool) -> None:
        for entry, was in earlier:
            if succeeded and entry.finding is was:
                entry.retire()

    return ended


def dismiss(ids: list[int]) -> None:
    """Take them off the list. One comes back only if it ends and then happens again."""
    for entry in list(_findings.values()):
        entry.dismissed |= entry.finding.id in ids


def findings() -> list[Finding]:
    return [entry.finding for entry in list(_findings.values()) if not entry.dismissed]


def say(text: str, origin: Origin | None = None) -> None:
    (origin or host.origin).write("stderr", f"mpnb: {text}\n")


class _Table:
    """How often each tensor has crossed, by path, oldest first."""

    def __init__(self) -> None:
        self.paths: dict[tuple[str, Direction], dict[Crossing, int]] = {}
        self._rows = 0

    def add(self, crossing: Crossing) -> None:
        key = crossing.path, crossing.direction
        layouts = self.paths.setdefault(key, {})
        self._rows += crossing not in layouts
        layouts[crossing] = layouts.get(crossing, 0) + 1
        if len(layouts) > _MAX_LAYOUTS:
            self._cut_oldest(key)
        elif self._rows > MAX_CROSSINGS:
            self._cut_oldest(next(iter(self.paths)))

    def _cut_oldest(self, key: tuple[str, Direction]) -> None:
        layouts = self.paths[key]
        count = layouts.pop(crossing := next(iter(layouts)))
        self._rows -= 1
        if not layouts:
            del self.paths[key]
        whose = crossing.owner, crossing.direction
        if whose not in _cut and len(_cut) >= _MAX_CUT_OWNERS:
            whose = "…", crossing.direction
        _, _, times, size = _cut.get(whose, (*whose, 0, 0))
        _cut[whose] = Cut(*whose, times + count, size + count * crossing.bytes)


_on_host, _on_device = _Table(), _Table()
_cut: dict[tuple[str, Direction], Cut] = {}
_lock = threading.RLock()


def crossed(crossing: Crossing) -> None:
    with _lock:
        is_on_host = crossing.source_device == crossing.target_device == "cpu"
        (_on_host if is_on_host else _on_device).add(crossing)


def crossings() -> list[tuple[Crossing, int]]:
    """Each with the number of times that it has crossed."""
    with _lock:
        paths = [*_on_device.paths.values(), *_on_host.paths.values()]
        return [row for layouts in paths for row in layouts.items()]


def cut_crossings() -> list[Cut]:
    return list(_cut.values())


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_lock)
