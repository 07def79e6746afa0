"""`mpnb export` writes a notebook as a script that plain `python` can run.

Joining the cells is not enough. Magics and a top-level `await` are not Python, and mpnb does some
of its work between cells, where a script has no pause. So each cell is rewritten to call
`mpnb.script`, which does at run time what the kernel would have done:

    in the notebook         in the script
    (Markdown)              # comments
    (cell 3 begins)         mpnb.script.cell(3)
    %load_ext mpnb          mpnb.enable()
    %%time                  with mpnb.script.time():
    !ls {folder}            mpnb.script.shell("ls {folder}")
    table  (the last line)  mpnb.script.display(table)
    %%background model      mpnb.script.background("model", "THE BODY")
    rows = await fetch()    async def _cell_3():
                                global rows
                                rows = await fetch()
                            mpnb.script.run_async(_cell_3())

IPython's own transformer first turns each magic into a call of `get_ipython()`. Those calls are
found in the syntax tree and replaced in the text, so the user's comments and layout survive. The
cells are then joined under a header, which has their `__future__` imports, and `mpnb.enable()` if
the notebook does not load mpnb itself. The export runs none of the notebook's code.

The cells' variables must stay global, where workers and later cells find them, so the script has no
`main()` and no main guard. If anything still needs IPython, such as another magic or `Out[3]`, each
such cell is named in an error and nothing is written.

assembly      joins the cells, and checks the script as a whole
translation   turns one cell into plain Python
magics        says what each magic becomes
coroutines    wraps a cell that needs an event loop
layout        replaces and indents code as text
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


def _report(path: object, *reasons: object, status: int = 2) -> int:
    """Print each reason to stderr after the path, and return the exit status."""
    for reason in reasons:
        print(f"mpnb export: {path}: {reason}", file=sys.stderr)
    return status


def run(arguments: argparse.Namespace) -> int:
    """Return 1 if a cell cannot be carried over, and 2 if a file cannot be read or written."""
    # Imported late, so that the other commands and `--help` do not wait for IPython.
    from mpnb.cli.export.assembly import assemble

    notebook: Path = arguments.notebook
    try:
        script = assemble(read_cells(notebook, "exported"), notebook.name)
    except CannotRead as error:
        return _report(notebook, error)
    if script.errors:
        advice = "nothing was written. Change those cells, or use `mpnb run`, which has IPython."
        return _report(notebook, *script.errors, advice, status=1)
    content = script.text.encode(errors="backslashreplace")
    if arguments.output == "-":
        sys.stdout.buffer.write(content)
    else:
        file = Path(arguments.output or notebook.with_suffix(".py"))
        if os.path.exists(file) and os.path.samefile(file, notebook):
            return _report(file, "this is the notebook itself. Choose another name with -o.")
        if file.stem in script.imported:
            reason = f"the notebook imports `{file.stem}`, which a file of this name would hide."
            return _report(file, f"{reason} Choose another name with -o.")
        try:
            with file.open("wb" if arguments.output else "xb") as opened:
                opened.write(content)
        except FileExistsError:
            return _report(file, "it exists already. To replace it, name it with -o.")
        except OSError as error:
            return _report(file, f"cannot be written: {error.strerror}")
        print(f"Wrote {file}")
    return _report(notebook, *script.notes, status=0)
