"""Takes each notebook through reading, analysis, the optional run and the report."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from mpnb.cli.check import reporting
from mpnb.cli.check.analysis import analyse
from mpnb.cli.check.findings import CannotCheck, Report
from mpnb.cli.reading import CannotRead, read_cells

INTERRUPTED = 130


def check_all(names: list[str], timeout: float | None, as_json: bool) -> int:
    """Check the notebooks, print the reports and return the exit status.

    If a `timeout` for each cell is given, the notebooks are run too.
    """
    reports = []
    try:
        paths = [path for name in names for path in _expand(name)]
        for path in dict.fromkeys(paths):
            reports.append(check(path, timeout))
            if not as_json:
                reporting.print_text(reports[-1])
    except KeyboardInterrupt:
        return INTERRUPTED
    if as_json:
        reporting.print_json(reports)
    if any(report.error for report in reports):
        return 2
    return int(any(report.findings for report in reports))


def check(path: Path, timeout: float | None = None) -> Report:
    """Check one notebook. If that cannot be done, the report's `error` says why."""
    report = Report(str(path))
    try:
        if os.path.isdir(path):
            raise CannotCheck("this folder holds no notebooks")
        cells = [cell for cell in read_cells(path, "checked") if cell.runs]
        analyse(cells, report)
        if timeout is not None:
            from mpnb.cli.check.running import run_cells  # Only a run needs jupyter_client.

            run_cells(cells, path.absolute().parent, timeout, report)
    except (CannotRead, CannotCheck) as error:
        report.error = str(error)
    return report


def _expand(name: str) -> Iterator[Path]:
    """Return the files that a folder, a wildcard or a file's name stands for.

    A name that matches nothing is kept, so that reading it says what is wrong.
    """
    if os.path.isdir(name):
        # `glob` leaves out hidden folders, such as .ipynb_checkpoints and .venv.
        matches = glob.glob(os.path.join(glob.escape(name), "**", "*.ipynb"), recursive=True)
    else:
        # Windows shells leave wildcards to the program.
        matches = [] if os.path.exists(name) else glob.glob(name)
    return map(Path, sorted(matches) or [name])
