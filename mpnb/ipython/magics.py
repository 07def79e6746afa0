"""Defines `%mpnb`, and the cell magics.

IPython would hand a cell magic its cell as text. mpnb's are instead rewritten into a call on the
first line, so that the rest runs as an ordinary cell. That call finds the running cell, and
registers what must happen when it ends. Only `%%background` takes the text, to run it elsewhere.
"""

from __future__ import annotations

import contextlib
import difflib
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from IPython.core.error import UsageError
from IPython.display import display

import mpnb
from mpnb import monitor
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.base.patching import patcher
from mpnb.fallback import single_process, switch
from mpnb.ipython import completion, long_runs, shown_dashboards, spawn_safe
from mpnb.ipython.breakpoints import Breakpoints
from mpnb.ipython.post_mortem import PostMortem
from mpnb.ipython.tracking import RunningCell, Tracker, background_cells
from mpnb.monitor.snapshot import start_method
from mpnb.serialize.pickler import PACKAGES
from mpnb.state import settings

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

CELL_MAGICS = ("spawn_safe", "single_process", "checkpoint", "cluster", "background")
# What a rewritten magic is given in place of its cell's text.
_THE_REST_OF_THIS_CELL = "(the rest of this cell)"


class _Command(NamedTuple):
    """One subcommand of `%mpnb`."""

    run: Callable[..., object]
    summary: str
    argument: str = ""  # As the help shows it. Empty if the command takes none.
    choices: Sequence[str] | None = ()  # None for an expression.


def _suggestion(word: str, choices: Iterable[str]) -> str:
    found = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {found[0]!r}?" if found else ""


def _split_first_word(text: str) -> tuple[str, str]:
    """Return the first word and the rest. Either may be empty."""
    parts = text.split(None, 1)
    first = parts[0] if parts else ""
    rest = parts[1] if len(parts) > 1 else ""
    return first, rest


def _leading_magics(lines: list[str]) -> list[tuple[str, str]]:
    """Return the name and the arguments of each of mpnb's cell magics at the top of a cell."""
    found = []
    for line in lines:
        name, arguments = _split_first_word(line.strip().removeprefix("%%"))
        if not (line.startswith("%%") and name in CELL_MAGICS):
            break
        found.append((name, arguments))
    return found


@contextlib.contextmanager
def _as_usage_errors() -> Iterator[None]:
    """Show a complaint about a magic's line without a traceback."""
    try:
        yield
    except (ValueError, NameError) as error:
        raise UsageError(str(error)) from None


class Magics:
    """The magics of one shell. The docstrings of the magic methods are the user's help."""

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

    def register(self) -> None:
        self.shell.register_magic_function(self.mpnb, "line", "mpnb")
        for name in CELL_MAGICS:
            self.shell.register_magic_function(getattr(self, name), "cell", name)
        transformers = self.shell.input_transformers_cleanup
        name = "the shell's input transformers"
        patcher.insert(name, lambda: transformers, len(transformers), self._rewrite_cell_magics)
        completion.install(self.shell, {name: c.choices for name, c in self._commands.items()})
        host.front_end = "notebook" if getattr(self.shell, "kernel", None) else "terminal"
        self._breakpoints.start()
        self._post_mortem.start()

    def unregister(self) -> None:
        self._breakpoints.stop()
        magics = self.shell.magics_manager.magics
        magics["line"].pop("mpnb", None)
        for name in CELL_MAGICS:
            magics["cell"].pop(name, None)

    def _rewrite_cell_magics(self, lines: list[str]) -> list[str]:
        """Turn each of mpnb's cell magics at the top of a cell into a call on its own line.

        The rest then runs as any cell does, with its displayed value, its `await` and its line
        numbers.
        """
        names = [name for name, _ in _leading_magics(lines)]
        if "background" in names and not (switch.is_on() or "single_process" in names):
            first = names.index("background")  # It is given the other magics as part of its text.
            return [lines[first], *lines[:first], *lines[first + 1 :]]
        calls = [
            f"get_ipython().run_cell_magic({name!r}, {line!r}, {_THE_REST_OF_THIS_CELL!r})\n"
            for name, line in _leading_magics(lines)
        ]
        rest = lines[len(calls) :]
        if calls and rest and rest[0].startswith("%%"):  # Another cell magic, below mpnb's.
            rest = [self.shell.transform_cell("".join(rest))]
        return [*calls, *rest]

    # This makes IPython skip it when it only checks whether some input is complete.
    _rewrite_cell_magics.has_side_effects = True  # type: ignore[attr-defined]

    def _cell_of_magic(self, name: str, line: str, cell: str) -> RunningCell | None:
        """Return the running cell that a cell magic stands at the top of.

        If the magic was called directly, with a cell's text, run that as a cell and return None.
        """
        if cell != _THE_REST_OF_THIS_CELL:
            result = self.shell.run_cell(f"%%{name} {line}\n{cell}")
            if not result.success:
                raise UsageError(f"The %%{name} cell failed.")
            return None
        running = self.tracker.running[-1] if self.tracker.running else None
        on_top = running and running.text.lstrip().startswith(tuple(f"%%{m}" for m in CELL_MAGICS))
        if not running or not (on_top or name == "single_process"):
            raise UsageError(f"%%{name} must be the first line of its cell.")
        return running

    def spawn_safe(self, line: str, cell: str) -> None:
        """%%spawn_safe [NAME] [--setup]

        Run the cell, and write it to a temporary module that `import NAME` finds. Workers run its
        imports and definitions; with --setup, each runs the whole cell once, before anything else.
        """
        if running := self._cell_of_magic("spawn_safe", line, cell):
            spawn_safe.begin(line, running)

    def single_process(self, line: str, cell: str) -> None:
        """Run this cell's pools, executors, loaders and processes in the kernel."""
        if line.strip():
            raise UsageError("%%single_process takes no arguments.")
        if running := self._cell_of_magic("single_process", line, cell):
            block = single_process()
            running.at_end.append(lambda _: block.__exit__())

    def checkpoint(self, line: str, cell: str) -> None:
        """%%checkpoint FILE [--keep | --restart]

        Save each item that this cell's pools, executors and joblib calls finish, and skip those
        that FILE has. If the code has changed since, --keep uses them and --restart drops them.
        """
        if running := self._cell_of_magic("checkpoint", line, cell):
            with _as_usage_errors():
                long_runs.begin_checkpoint(line, running)

    def cluster(self, line: str, cell: str) -> None:
        """%%cluster [EXPR]

        Run this cell's pools, executors and joblib calls on a Dask cluster. EXPR gives a client or
        a scheduler's address. Without it, the current client is used.
        """
        __tracebackhide__ = True
        if running := self._cell_of_magic("cluster", line, cell):
            with _as_usage_errors():
                long_runs.begin_cluster(line, running)

    cluster._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]

    def background(self, line: str, cell: str) -> None:
        """%%background [NAME ...]

        Run the cell in a worker, and leave the notebook free. When it ends, the variables that it
        assigned come back, and so does each NAME. `%mpnb wait` waits for that.
        """
        __tracebackhide__ = True
        if cell == _THE_REST_OF_THIS_CELL:  # Single-process mode is on, so it runs here.
            return
        if switch.is_on() or not self.tracker.running:
            self._cell_of_magic("background", line, cell)
            return
        running, lines = self.tracker.running[-1], cell.splitlines(keepends=True)
        others = _leading_magics(lines)
        if "cluster" in dict(others):
            raise UsageError(long_runs.CLUSTER_IN_BACKGROUND)
        if [name for name, _ in others] not in ([], ["checkpoint"]):
            raise UsageError("Of mpnb's magics, only one %%checkpoint can go with %%background.")
        if "".join(lines[len(others) :]).lstrip().startswith("%%capture"):
            raise UsageError("%%capture cannot run in a background cell.")
        saving = self.shell.var_expand(others[0][1], depth=2) if others else None
        source, file = long_runs.cache_cell(self.shell, "".join(lines[len(others) :]), running)
        outermost = self.tracker.running[0]
        with _as_usage_errors():
            long_runs.start_background(outermost.cell_id or cell, line, source, file, saving)

    def mpnb(self, line: str) -> None:
        """Show the dashboard, or run a command. `%mpnb help` lists them."""
        name, rest = _split_first_word(line)
        if not name or name.startswith("#"):
            show_dashboard(self.shell)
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

    mpnb._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]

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


def show_dashboard(shell: InteractiveShell) -> None:
    """Display the dashboard, or print the status as text in a terminal."""
    if getattr(shell, "kernel", None) is None:
        print(monitor.render_text(monitor.status()))
    else:
        shown_dashboards.show()
