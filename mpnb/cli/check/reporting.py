"""Prints reports, for people or for programs."""

import dataclasses
import json
import sys
from typing import TextIO

from mpnb.cli.check.findings import Report


def print_text(report: Report) -> None:
    for finding in report.findings:
        line = f", line {finding.line}" if finding.line else ""
        where = f"{report.path}: cell {finding.cell}{line}"
        _print(f"{where}: {finding.message} [{finding.code}]", sys.stdout)
        if finding.platforms:
            _print(f"  breaks on   {', '.join(finding.platforms)}", sys.stdout)
        _print(f"  to fix it   {finding.fix}", sys.stdout)
    for note in report.notes:
        _print(f"{report.path}: note: {note}", sys.stderr)
    if report.error:
        _print(f"{report.path}: error: {report.error}", sys.stderr)


def print_json(reports: list[Report]) -> None:
    print(json.dumps({"notebooks": [dataclasses.asdict(report) for report in reports]}, indent=2))


def _print(text: str, stream: TextIO) -> None:
    # Text from a notebook must not steer the terminal, and a Windows pipe is not UTF-8.
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
