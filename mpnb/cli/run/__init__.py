"""`mpnb run` runs a script or a notebook with mpnb on.

The file runs in this very process, so the streams, signals and exit status are its own.

script     runs a `.py` file, as `python` does
notebook   runs an `.ipynb` file, in an IPython shell with no kernel
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from mpnb.cli.reading import CannotRead


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] FILE [ARG ...]"
    # The file and its arguments are taken as one, so that options and `--` after it stay its own.
    parser.add_argument(
        "command",
        nargs=argparse.PARSER,
        metavar="FILE",
        help="a .py or .ipynb file, and its own arguments",
    )


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command
    sys.argv[:] = command[1:] if command[0] == "--" else command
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
    if not sys.flags.safe_path:  # The file's folder replaces the one that Python put in for mpnb.
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    return start()
