"""`mpnb export`.

assembly      the script as a whole: its imports, comments and cells
translation   one cell as plain Python
magics        what each magic becomes; `mpnb.script` has the functions that it calls
coroutines    cells that await
layout        replacing and indenting code
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from mpnb.cli.reading import CannotRead, read_cells


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("notebook", metavar="NOTEBOOK", type=Path, help="an .ipynb file")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="write here, over any such file, or with - to standard output "
        "(default: beside the notebook as a .py file, unless there is one)",
    )


def _tell(path: object, *reasons: object, status: int = 2) -> int:
    for reason in reasons:
        print(f"mpnb export: {path}: {reason}", file=sys.stderr)
    return status


def run(arguments: argparse.Namespace) -> int:
    """Return 1 if a cell cannot be carried over, and 2 if a file cannot be read or written."""
    from mpnb.cli.export.assembly import assemble  # It imports IPython.

    notebook: Path = arguments.notebook
    try:
        script = assemble(read_cells(notebook, "exported"), notebook.name)
    except CannotRead as error:
        return _tell(notebook, error)
    if script.errors:
        advice = "nothing was written. Change those cells, or use `mpnb run`, which has IPython."
        return _tell(notebook, *script.errors, advice, status=1)
    content = script.text.encode(errors="backslashreplace")
    if arguments.output == "-":
        sys.stdout.buffer.write(content)
    else:
        file = Path(arguments.output or notebook.with_suffix(".py"))
        if os.path.exists(file) and os.path.samefile(file, notebook):
            return _tell(file, "this is the notebook itself. Choose another name with -o.")
        if file.stem in script.imported:
            reason = f"the notebook imports `{file.stem}`, which a file of this name would hide."
            return _tell(file, f"{reason} Choose another name with -o.")
        try:
            with file.open("wb" if arguments.output else "xb") as opened:
                opened.write(content)
        except FileExistsError:
            return _tell(file, "it exists already. To replace it, name it with -o.")
        except OSError as error:
            return _tell(file, f"cannot be written: {error.strerror}")
        print(f"Wrote {file}")
    return _tell(notebook, *script.notes, status=0)
