"""Findings, and the tensors that crossed. Both are bounded, and both are kept in the kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

from mpnb.base.errors import message
from mpnb.base.host import Origin, host

MAX_FINDINGS = 100
MAX_CROSSINGS = 1000


class Crossing(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    direction: str
    source_device: str
    target_device: str
    transport: str


_findings: dict[tuple[str, object], dict[str, str]] = {}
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
    _findings[key] = {"code": code, "message": text, "fix": fix}
    _trim(_findings, MAX_FINDINGS)
    if host.ask:
        host.ask("finding", code, text, fix, about, show)
    elif show:
        say(message(f"{code}: {text}", to_fix_it=fix), origin)


def say(text: str, origin: Origin | None = None) -> None:
    (origin or host.origin).write("stderr", f"mpnb: {text}\n")


def crossed(crossing: Crossing) -> None:
    key = crossing.path, crossing.direction
    _, count = _crossings.get(key, (None, 0))
    _crossings[key] = crossing, count + 1
    _trim(_crossings, MAX_CROSSINGS)


def findings() -> list[dict[str, str]]:
    return [dict(entry) for entry in list(_findings.values())]


def crossings() -> list[dict[str, Any]]:
    return [
        {**crossing._asdict(), "shape": list(crossing.shape), "count": count}
        for crossing, count in list(_crossings.values())
    ]
