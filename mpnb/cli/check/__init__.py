"""`mpnb check` reports what in a notebook will break on Windows, on macOS or on Python 3.14.

A search of the text cannot tell that. Whether `pool.map(f, rows)` breaks depends on what `pool` and
`f` are, on the start method, on whether mpnb is loaded by then, and on the `if` around the call. So
the check is an abstract interpreter: it follows the cells from top to bottom as Python would, but
with descriptions of values in place of the values. Without `--run`, it runs none of the notebook's
code and starts no process.

    .ipynb -> cells -> syntax trees -+-> followed as on Windows -----+-> merged by line -> report
                                     +-> followed as on macOS -------+
                                     +-> followed as on Python 3.14 -+

In each pass `sys.platform` and the like are constants, so a branch for another platform is skipped.
The notebook's own functions are followed where they are called. A library is known only by dotted
names, such as "multiprocessing.Pool.map", which the rules match. When a call gives work to other
processes, the check looks at what would be pickled, and then follows the task as the worker would
run it, to see which variables it reads.

Where the check cannot tell, it must say nothing. A value that it cannot work out is `UNKNOWN`, and
is taken to be fine to send. A value that depends on the machine, such as an environment variable,
is `MACHINE`, and code under a test of one is taken to be guarded. The check must also end soon: it
follows a loop for at most four rounds, does not follow recursion, and stops entering functions when
a cell has taken too many steps.

command              takes each file through the steps below
parsing              turns a cell into a syntax tree
analysis             follows the cells once for each of `platforms`
running              runs the cells under spawn, for `--run`
findings, reporting  hold what was found, and print it as text or JSON

The interpreter works on `values`. It is a chain of classes, each a subclass of the one before:

expressions, statements  the Python language
library_calls            built-ins and common library calls
portability              what a platform lacks
crossing                 whether what is sent to a worker arrives
worker_calls             which calls start workers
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
