"""Defines `%mpnb`, and the cell magics.

IPython would hand a cell magic its cell as text. mpnb's are instead rewritten into a call on the
first line, so that the rest runs as an ordinary cell. That call finds the running cell, and
registers what must happen when it ends. Only `%%background` takes the text, to run it elsewhere.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from IPython.core.error import UsageError

from mpnb.base import deferred
from mpnb.base.host import host
from mpnb.base.patching import patcher
from mpnb.ipython import completion, long_runs
from mpnb.ipython.tracking import RunningCell, Tracker

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from mpnb.ipython.commands import Commands

CELL_MAGICS = ("spawn_safe", "single_process", "checkpoint", "cluster", "background")
# What a rewritten magic is given in place of its cell's text.
_THE_REST_OF_THIS_CELL = "(the rest of this cell)"


def split_first_word(text: str) -> tuple[str, str]:
    """Return the first word and the rest. Either may be empty."""
    parts = text.split(None, 1)
    first = parts[0] if parts else ""
    rest = parts[1] if len(parts) > 1 else ""
    return first, rest


def _leading_magics(lines: list[str]) -> list[tuple[str, str]]:
    """Return the name and the arguments of each of mpnb's cell magics at the top of a cell."""
    found = []
    for line in lines:
        name, arguments = split_first_word(line.strip().removeprefix("%%"))
        if not (line.startswith("%%") and name in CELL_MAGICS):
            break
        found.append((name, arguments))
    return found


def _is_single_process() -> bool:
    deferred.load()
    from mpnb.fallback import switch

    return switch.is_on()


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
        self._commands: Commands | None = None

    def connect_commands(self, undo: contextlib.ExitStack) -> None:
        from mpnb.ipython.commands import Commands

        self._commands = Commands(self.shell, self.tracker)
        self._commands.connect(undo)

    @property
    def commands(self) -> Commands:
        deferred.load()
        if self._commands is None:
            raise UsageError("%mpnb could not be set up. Try %reload_ext mpnb.")
        return self._commands

    def register(self) -> None:
        self.shell.register_magic_function(self.mpnb, "line", "mpnb")
        for name in CELL_MAGICS:
            self.shell.register_magic_function(getattr(self, name), "cell", name)
        transformers = self.shell.input_transformers_cleanup
        name = "the shell's input transformers"
        patcher.insert(name, lambda: transformers, len(transformers), self._rewrite_cell_magics)
        completion.install(self.shell, lambda: self.commands.choices())
        host.front_end = "notebook" if getattr(self.shell, "kernel", None) else "terminal"

    def unregister(self) -> None:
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
        if "background" in names and not (_is_single_process() or "single_process" in names):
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
        deferred.load()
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
            from mpnb.ipython import spawn_safe

            spawn_safe.begin(line, running)

    def single_process(self, line: str, cell: str) -> None:
        """Run this cell's pools, executors, loaders and processes in the kernel."""
        if line.strip():
            raise UsageError("%%single_process takes no arguments.")
        if running := self._cell_of_magic("single_process", line, cell):
            from mpnb.fallback import single_process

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
        if _is_single_process() or not self.tracker.running:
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
        __tracebackhide__ = True
        self.commands.run(*split_first_word(line))

    mpnb._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]
