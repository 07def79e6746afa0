"""`mpnb check`: what in a notebook will break on Windows, on macOS or on Python 3.14.

command                           takes each file through the steps below
parsing                           a cell becomes a syntax tree
analysis                          follows the cells once for each of `platforms`
running                           `--run`
findings, reporting               what is said, as text or JSON

The follower runs nothing. It tracks `values`, and each layer of it extends the one before:

expressions, statements           the Python language
everyday                          built-ins and common library calls
portability                       what a platform lacks
crossing                          whether what is sent to a worker arrives
handovers                         which calls start workers
"""

import argparse
import math

DEFAULT_TIMEOUT = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "notebooks", nargs="+", metavar="NOTEBOOK", help="an .ipynb file, or a folder of them"
    )
    parser.add_argument(
        "--run", action="store_true", help="also run each notebook under spawn, in its folder"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="with --run, how long one cell may take (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if all is well, 1 for findings, and 2 if a file could not be checked."""
    # Imported late, so that the other commands and `--help` do not wait for IPython.
    from mpnb.cli.check import command

    return command.check_all(
        arguments.notebooks, arguments.timeout if arguments.run else None, arguments.json
    )


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds
