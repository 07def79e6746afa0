"""Carries out `%mpnb` and its commands. It is imported on first use."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from IPython.core.error import UsageError
from IPython.display import display

import mpnb
from mpnb import monitor
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.base.options import options
from mpnb.base.start_methods import PACKAGES, start_method
from mpnb.fallback import single_process, switch
from mpnb.ipython import shown_dashboards
from mpnb.ipython.breakpoints import Breakpoints
from mpnb.ipython.origins import CellOrigin
from mpnb.ipython.post_mortem import PostMortem
from mpnb.ipython.tracking import Tracker, background_cells
from mpnb.state import settings
from mpnb.workers.in_kernel.worker import Worker, on_start

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


class _Command(NamedTuple):
    """One subcommand of `%mpnb`."""

    run: Callable[..., object]
    summary: str
    argument: str = ""  # As the help shows it. Empty if the command takes none.
    choices: Sequence[str] | None = ()  # None for an expression.


def _suggestion(word: str, choices: Iterable[str]) -> str:
    import difflib

    found = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {found[0]!r}?" if found else ""


class Commands:
    """The commands of one shell's `%mpnb`."""

    def __init__(self, shell: InteractiveShell, tracker: Tracker) -> None:
        self.shell, self.tracker = shell, tracker
        self._breakpoints = Breakpoints(shell, tracker)
        self._post_mortem = PostMortem(shell)
        methods = multiprocessing.get_all_start_methods()
        self._commands = {
            "status": _Command(self._status, "jobs, workers, tensors and findings, as text"),
            "method": _Command(self._method, "show or set the start method", "[NAME]", methods),
            "single": _Command(self._single, "run tasks in the kernel", "on|off", ("on", "off")),
            "why": _Command(self._why, "what is sent to a worker with this object", "EXPR", None),
            "stacks": _Command(lambda: print(monitor.stacks()), "where every worker is now"),
            "stop": _Command(self._stop, "end this kernel's workers"),
            "wait": _Command(self._wait, "wait for background cells, and raise their errors"),
            "debug": _Command(self._debug, "run the latest failure again, in the debugger"),
            "tune": _Command(self._tune, "time a few settings of a DataLoader", "LOADER", None),
            "doctor": _Command(self._doctor, "check the environment", "[--full]", ("--full",)),
            "help": _Command(self._help, "this list"),
        }

    def connect(self, undo: contextlib.ExitStack) -> None:
        """Start what must be in place before workers run: debugging, and `auto_show`."""
        self._breakpoints.start()
        undo.callback(self._breakpoints.stop)
        self._post_mortem.start()
        on_start.append(self._auto_show)

    def _auto_show(self, worker: Worker) -> None:
        """Show the dashboard as a cell starts its first worker, if `auto_show` is on."""
        origin = host.origin
        if not (options.auto_show and isinstance(origin, CellOrigin)) or worker.kind == "helper":
            return
        if threading.current_thread() is threading.main_thread() and not origin.has_dashboard:
            origin.has_dashboard = True
            self._show_dashboard()

    def choices(self) -> dict[str, Sequence[str] | None]:
        """Return the choices for each command's argument, or None for an expression."""
        return {name: command.choices for name, command in self._commands.items()}

    def run(self, name: str, rest: str) -> None:
        """Carry out a command, given the first word after `%mpnb` and the rest of the line."""
        __tracebackhide__ = True
        if not name or name.startswith("#"):
            self._show_dashboard()
            return
        name = "help" if name in ("-h", "--help") else name
        if not (command := self._commands.get(name)):
            raise UsageError(
                f"%mpnb has no command {name!r}.{_suggestion(name, self._commands)} "
                f"It has: {', '.join(self._commands)}."
            )
        if command.choices is not None:  # An expression may hold a `#`.
            rest = rest.partition("#")[0]
        if command.argument:
            command.run(rest.strip())
        elif rest.strip():
            raise UsageError(f"%mpnb {name} takes no argument.")
        else:
            command.run()

    def _method(self, name: str) -> None:
        available = multiprocessing.get_all_start_methods()
        if not name:
            print(start_method())
            return
        if name not in available:
            raise UsageError(
                f"{name!r} is not a start method here.{_suggestion(name, available)} "
                f"Choose from: {', '.join(available)}."
            )
        for package in PACKAGES:
            settings.when_imported(package, lambda m: m.set_start_method(name, force=True))
        self.tracker.method_changed()

    def _single(self, position: str) -> None:
        if position not in ("on", "off", ""):
            raise UsageError(f"%mpnb single takes on or off, not {position!r}.")
        if position:
            single_process(position == "on")
        else:
            print("on" if switch.is_on() else "off")

    def _evaluate(self, command: str, expression: str, example: str) -> object:
        if not expression:
            raise UsageError(
                f"%mpnb {command} needs something to look at, as in: %mpnb {command} {example}"
            )
        try:
            return self.shell.ev(expression)
        except Exception as error:
            raise UsageError(
                f"%mpnb {command} could not evaluate {expression!r}: {one_line(error)}"
            ) from None

    def _why(self, expression: str) -> None:
        display(mpnb.why(self._evaluate("why", expression, "dataset"), expression))

    def _status(self) -> None:
        print(monitor.render_text(monitor.status()))

    def _stop(self) -> None:
        count = monitor.stop()
        noun = "worker" if count == 1 else "workers"
        print(f"Stopped {count} {noun}.")

    def _wait(self) -> None:
        __tracebackhide__ = True
        for cells in background_cells:
            cells.wait()

    def _doctor(self, option: str) -> None:
        from mpnb.monitor import doctor

        if option not in ("", "--full"):
            raise UsageError("%mpnb doctor takes no argument but --full.")
        print(doctor.report()[1])
        if option and not doctor.show_self_test():
            raise UsageError("The self-test failed. Please report the lines above.")

    def _debug(self) -> None:
        self._breakpoints.in_force = True
        try:
            self._post_mortem.debug()
        finally:
            self._breakpoints.in_force = False

    def _tune(self, expression: str) -> None:
        loader = self._evaluate("tune", expression, "loader")
        if "torch" not in sys.modules:
            raise UsageError(f"%mpnb tune takes a DataLoader, and {expression} is not one.")
        from mpnb.pytorch.tuning import tune  # type: ignore[import-untyped,unused-ignore]

        try:
            tune(loader, expression)
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from None

    def _help(self) -> None:
        rows = {"%mpnb": "show the dashboard"}
        rows |= {f"%mpnb {name} {c.argument}": c.summary for name, c in self._commands.items()}
        rows["%%background [NAME ...]"] = "run this cell in a worker, and leave the notebook free"
        rows["%%checkpoint FILE"] = "save this cell's finished items, and skip those that are saved"
        rows["%%cluster [EXPR]"] = "run this cell's pools, executors and joblib calls on Dask"
        rows["%%single_process"] = "run this cell's tasks in the kernel"
        rows["%%spawn_safe"] = "write this cell to a module that workers import"
        width = max(map(len, rows)) + 2
        print("\n".join(usage.ljust(width) + summary for usage, summary in rows.items()))

    def _show_dashboard(self) -> None:
        """Display the dashboard, or print the status as text in a terminal."""
        if getattr(self.shell, "kernel", None) is None:
            self._status()
        else:
            shown_dashboards.show()
