"""Findings, and the tensors that crossed. Both are bounded, and both are kept in the kernel."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from mpnb.base.errors import message
from mpnb.base.host import Origin, host
from mpnb.base.log import logger
from mpnb.base.messages import Request

MAX_FINDINGS = 100
MAX_CROSSINGS = 1000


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


class Finding(NamedTuple):
    code: str
    message: str
    fix: str


class ReportFinding(Request[None]):
    """The kernel keeps the journal."""

    code: str
    text: str
    fix: str
    about: object
    show: bool


_findings: dict[tuple[str, object], Finding] = {}
_crossings: dict[tuple[str, str], tuple[Crossing, int]] = {}


def _trim(table: dict[Any, Any], limit: int) -> None:
    while len(table) > limit:
        table.pop(next(iter(table.copy())), None)


def finding(
    code: str,
    text: str,
    fix: str,
    *,
    about: object = None,
    origin: Origin | None = None,
    show: bool = True,
) -> None:
    """Record a finding, once for each thing it is `about`, and show it in the cell.

    `show=False` is for a finding that also reaches the user as an exception.
    """
    key = code, text if about is None else about
    if key in _findings:
        return
    _findings[key] = Finding(code, text, fix)
    logger.debug("Finding %s: %s", code, text)
    _trim(_findings, MAX_FINDINGS)
    if host.ask:
        host.ask(ReportFinding(code, text, fix, about, show))
    elif show:
        say(message(f"{code}: {text}", to_fix_it=fix), origin)


def say(text: str, origin: Origin | None = None) -> None:
    (origin or host.origin).write("stderr", f"mpnb: {text}\n")


def crossed(crossing: Crossing) -> None:
    key = crossing.path, crossing.direction
    _, count = _crossings.get(key, (None, 0))
    _crossings[key] = crossing, count + 1
    _trim(_crossings, MAX_CROSSINGS)


def findings() -> list[Finding]:
    return list(_findings.values())


def crossings() -> list[tuple[Crossing, int]]:
    """Each with the number of times that it has crossed."""
    return list(_crossings.values())
