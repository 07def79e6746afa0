"""`mpnb run`. The file runs in this very process, so its streams, signals and status are its own.

script     a `.py` file, as `python` runs it
notebook   an `.ipynb` file, in an IPython shell with no kernel
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from mpnb.cli.reading import CannotRead


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] FILE [ARG ...]"
    # As one argument, so that options and `--` after the file's name stay the file's.
    parser.add_argument(
        "command",
        nargs=argparse.PARSER,
        metavar="FILE",
        help="a .py or .ipynb file, and its own arguments",
    )


def run(arguments: argparse.Namespace) -> int:
    sys.argv[:] = arguments.command[arguments.command[0] == "--" :]
    path = Path(sys.argv[0])
    if path.suffix.lower() == ".ipynb":
        from mpnb.cli.run.notebook import load
    else:
        from mpnb.cli.run.script import load
    try:
        start = load(path)
    except CannotRead as error:
        print(f"mpnb run: {path}: {error}", file=sys.stderr)
        return 2
    if not sys.flags.safe_path:  # In place of the folder that Python put there for mpnb.
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    return start()
