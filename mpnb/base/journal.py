"""Record findings: the problems that mpnb has noticed, each with advice on how to fix it.

A finding is active until its cause has gone. The record is bounded in size, and is kept in the
kernel: a worker passes each new finding on to its parent.
"""

from __future__ import annotations

import itertools
import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mpnb.base.errors import message
from mpnb.base.host import Origin, host
from mpnb.base.log import logger
from mpnb.base.messages import Request

MAX_FINDINGS = 100
# These describe the kernel's state rather than one run, and are not looked for a second time.
_LASTING = ("state_not_sent", "stale_value")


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


@dataclass(eq=False, repr=False)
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
    `show=False` is for a finding that also reaches the user as an exception.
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
