"""Holds what a check has found in one notebook."""

from dataclasses import dataclass, field
from typing import NamedTuple

LOAD_FIX = "run `%load_ext mpnb` in the first cell"


class CannotCheck(Exception):
    """The file cannot be checked at all. The message is one line, and follows the path."""


class Place(NamedTuple):
    """A line of a cell. Both numbers count from 1.

    Cells of every type count, as they do in JupyterLab's status bar.
    """

    cell: int
    line: int

    def __str__(self) -> str:
        return f"cell {self.cell}, line {self.line}"


@dataclass(frozen=True)
class Finding:
    cell: int
    line: int | None
    code: str
    message: str
    fix: str
    platforms: tuple[str, ...] = ()  # Empty for what a run found: it saw this machine only.


@dataclass
class Report:
    """The result for one notebook. Its fields, and those of `Finding`, are `--json`'s keys."""

    path: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What was left unchecked, and why.
    error: str | None = None
