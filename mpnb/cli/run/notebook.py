"""Runs a notebook's cells in an IPython shell that has this process's own streams."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from mpnb.base.host import host
from mpnb.cli.export.coroutines import needs_a_loop
from mpnb.cli.export.translation import shows_value
from mpnb.cli.reading import Cell, read_cells
from mpnb.script import enabling, magics
from mpnb.script.cells import be_like_a_kernel, follow_working_folder, wait_for_background_cells


class _PlainDisplayHook(DisplayHook):  # type: ignore[misc]
    """Prints a cell's value as text, with no `Out[3]:` before it."""

    is_shown = False  # It is set for each cell, by the rule that an exported script follows.

    def write_output_prompt(self) -> None: ...
    def finish_displayhook(self) -> None:
        self._is_active = False

    def write_format_data(self, data: dict[str, object], *_: object, **__: object) -> None:
        if self.is_shown and "text/plain" in data:
            print(data["text/plain"])


class _Shell(InteractiveShell):  # type: ignore[misc]
    """An IPython shell for batch jobs. It prints errors to stderr, and runs no GUI event loop."""

    def system(self, command: str) -> None:
        self.user_ns["_exit_code"] = magics.system(self.var_expand(command, depth=1))

    def should_run_async(
        self, cell: str, *, transformed_cell: str | None = None, **_: object
    ) -> bool:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return needs_a_loop(transformed_cell or "")
        return False

    def enable_gui(self, gui: str | None = None) -> None: ...

    def enable_matplotlib(self, gui: str | None = None) -> object:
        return super().enable_matplotlib(
            "inline" if (gui or "") in magics.IN_PAGE_BACKENDS else gui
        )

    def init_user_ns(self) -> None:
        super().init_user_ns()
        for name in "exit", "quit":  # IPython's own only ask a front end to leave.
            self.user_ns[name] = self.user_ns_hidden[name] = sys.exit

    def showtraceback(self, *args: object, **options: object) -> None:
        if not isinstance(sys.exception(), SystemExit):
            with contextlib.redirect_stdout(sys.stderr):
                super().showtraceback(*args, **options)

    def showsyntaxerror(self, *args: object, **options: object) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            super().showsyntaxerror(*args, **options)

    def _showtraceback(self, kind: object, error: object, lines: list[str]) -> None:
        """Print to the real stderr, which `%%capture` does not hide, as in a kernel."""
        print("\n".join(line.rstrip("\n") for line in lines), file=sys.__stderr__)


def load(path: Path) -> Callable[[], int]:
    """Read the notebook, and return a function that runs it and returns the exit status."""
    return functools.partial(_run, [cell for cell in read_cells(path, "run") if cell.runs])


def _start_shell() -> Any:
    """Make the shell, and load mpnb in it.

    It has none of the user's profile, as a nightly job on another machine would not.
    """
    config = Config({"HistoryManager": {"enabled": False}})
    shell = _Shell.instance(config=config, displayhook_class=_PlainDisplayHook, colors="nocolor")
    shell.InteractiveTB.set_mode("Plain")
    warnings.filterwarnings("ignore", "To exit: use")  # IPython's answer to `sys.exit`.
    be_like_a_kernel()
    host.limits_output = False
    enabling.enable()
    enabling.watch_exit()
    load_ext = shell.find_line_magic("load_ext")

    def load_quietly(name: str) -> None:
        """Load an extension unless it is loaded. IPython would print that mpnb already is."""
        if name.strip() not in shell.extension_manager.loaded:
            load_ext(name)

    shell.register_magic_function(load_quietly, "line", "load_ext")
    return shell


def _run(cells: list[Cell]) -> int:
    """Run the cells up to the first error that is not expected, and return the exit status."""
    shell = _start_shell()
    results: list[object] = []  # Those of one cell, and before it of any cells that it ran.
    shell.events.register("post_run_cell", results.append)
    for cell in cells:
        # Tracebacks name a cell by its count and mpnb by the history. Both get its position.
        shell.execution_count = cell.number
        for history in (
            shell.history_manager.input_hist_parsed,
            shell.history_manager.input_hist_raw,
        ):
            history += [""] * (cell.number - len(history))
        shell.displayhook.is_shown = shows_value(cell.source)
        results.clear()
        follow_working_folder()
        # By its id, a background cell is told from another that has the same text.
        result = shell.run_cell(cell.source, store_history=True, cell_id=f"cell-{cell.number}")
        # `%%capture` runs the rest as a cell of its own, and takes no notice of how that ends.
        if result.success and cell.source.lstrip().startswith("%%capture") and len(results) > 1:
            result = results[-2] or result
        error = result.error_before_exec or result.error_in_exec
        if isinstance(error, SystemExit | KeyboardInterrupt):
            sys.excepthook = lambda *_: None  # The shell has shown it.
            raise error
        if error is not None and not cell.may_fail:
            return 1
    wait_for_background_cells()
    return 0
