"""Parses the `mpnb` command line and runs a subcommand.

Each subcommand but `doctor` is a module with `add_arguments` and `run`. All of these are imported
for every command, so they put off their slow imports until `run`.

autoload   loads mpnb in every kernel, or stops doing so
check/     says what in a notebook will break on other platforms
demo       runs an example notebook
export/    writes a notebook as a script
run/       runs a script or a notebook with mpnb on
self_test  tries each part of mpnb, for `doctor --full`
reading    takes the cells out of a notebook file
kernel     drives a throwaway kernel
"""

from __future__ import annotations

import argparse
import io
import sys

import mpnb
from mpnb.cli import autoload, check, demo, export, run


def _doctor(arguments: argparse.Namespace) -> int:
    from mpnb import patches
    from mpnb.base import deferred
    from mpnb.monitor import doctor

    deferred.load()
    patches.install()
    works, text = doctor.report()
    print(text, flush=True)
    if arguments.full:
        from mpnb.cli import self_test

        works &= self_test.run()
    return int(not works)


def main(arguments: list[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    parser = argparse.ArgumentParser(prog="mpnb", description="Multiprocessing for notebooks.")
    parser.add_argument("--version", action="version", version=f"mpnb {mpnb.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, text in [
        ("demo", demo, "run an example notebook in a real kernel, and show its output"),
        ("check", check, "say what in a notebook will break on Windows, macOS or Python 3.14"),
        ("run", run, "run a script or a notebook with mpnb on, so that it needs no main guard"),
        ("export", export, "write a notebook as a script that plain python can run"),
        ("autoload", autoload, "load mpnb in every kernel, or stop doing so"),
    ]:
        command = commands.add_parser(name, help=text, description=text)
        module.add_arguments(command)
        command.set_defaults(action=module.run)
    command = commands.add_parser("doctor", help="report on this environment")
    command.add_argument("--full", action="store_true", help="also test each part of mpnb")
    command.set_defaults(action=_doctor)
    parsed = parser.parse_args(arguments)
    if parsed.action is run.run:  # The user's file must get the streams and Ctrl-C unchanged.
        return int(run.run(parsed))
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # A Windows pipe cannot show every character.
            stream.reconfigure(errors="backslashreplace")
    try:
        return int(parsed.action(parsed))
    except KeyboardInterrupt:
        return 130
