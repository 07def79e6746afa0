"""Follows a notebook from top to bottom once for each platform, and merges what is found."""

import dataclasses
import re
import sys

from mpnb.cli.check.expressions import Guard
from mpnb.cli.check.findings import Finding, Place, Report
from mpnb.cli.check.parsing import MPNB_MAGICS, ParsedCell, parse
from mpnb.cli.check.platforms import PLATFORMS, Platform
from mpnb.cli.check.values import Scope
from mpnb.cli.check.worker_calls import WorkerCalls
from mpnb.cli.reading import Cell

IGNORE = re.compile(r"#\s*mpnb:\s*ignore\b")
LOADS_MPNB = re.compile(r"(?m)^\s*(%(re)?load_ext +mpnb|mpnb\.enable)\b")


def analyse(cells: list[Cell], report: Report) -> None:
    """Add to the report what following the cells finds on any platform."""
    parsed = {cell: _parse(cell, report) for cell in cells}
    by_number = {cell.number: cell for cell in cells}
    # A line gets one finding for each code, however many of its values or platforms fail.
    merged: dict[tuple[int, int, str], Finding] = {}
    for platform in PLATFORMS:
        for finding in _follow(parsed, platform, report):
            line = finding.line or 1
            key = finding.cell, line, finding.code
            known = merged.get(key, finding)
            if platform.name not in known.platforms and not _is_ignored(
                by_number[finding.cell], line
            ):
                platforms = (*known.platforms, platform.name)
                merged[key] = dataclasses.replace(known, platforms=platforms)
    report.findings += [merged[key] for key in sorted(merged)]


def _is_ignored(cell: Cell, line: int) -> bool:
    lines = cell.source.split("\n")
    return line <= len(lines) and IGNORE.search(lines[line - 1]) is not None


def _parse(cell: Cell, report: Report) -> ParsedCell:
    """Parse a cell, or note that it cannot be parsed.

    Such a cell counts as empty, except that it still loads mpnb if its text does.
    """
    try:
        return parse(cell.source)
    except SyntaxError as error:
        # This is no finding: the platform is not to blame, and a newer Python may accept the cell.
        where = f" on line {error.lineno}" if error.lineno else ""
        python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
        report.notes.append(
            f"cell {cell.number} was not checked: {python} cannot parse it{where} ({error.msg})"
        )
        return parse("%load_ext mpnb" if LOADS_MPNB.search(cell.source) else "")


def _follow(cells: dict[Cell, ParsedCell], platform: Platform, report: Report) -> list[Finding]:
    """Follow all the cells as they would run on one platform, and return the findings."""
    notebook = WorkerCalls(platform)
    for cell, parsed in cells.items():
        magics, was_single = parsed.magics, notebook.single_process
        notebook.steps, notebook.made_by = 0, "kernel"
        notebook.guard = Guard.MACHINE if cell.may_fail else Guard.NONE
        for name in magics.keys() & MPNB_MAGICS:
            notebook.require_loaded(f"%%{name}", Place(cell.number, magics[name][0]))
        if "spawn_safe" in magics:
            notebook.made_by = "worker" if "--setup" in magics["spawn_safe"][1] else "spawn_safe"
        notebook.single_process |= "single_process" in magics
        try:
            if "background" in magics and not notebook.single_process:
                notebook.follow_background(parsed.body, Place(cell.number, magics["background"][0]))
            else:
                notebook.follow_block(parsed.body, Scope(cell.number, notebook.globals))
        except RecursionError:
            note = f"cell {cell.number} was checked only in part: its code is too deeply nested"
            if note not in report.notes:
                report.notes.append(note)
        if "single_process" in magics:
            notebook.single_process = was_single
    return notebook.findings
