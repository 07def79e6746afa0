"""Reads the running script, and follows it from cell to cell.

In a notebook, IPython gives mpnb each cell's code and says when it begins and ends. Here the code
comes from the script's own source. A script is one cell, unless calls of `mpnb.script.cell` divide
it.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import traceback
import warnings
from types import SimpleNamespace
from typing import NamedTuple

from mpnb.base import journal, log
from mpnb.base.host import Origin, host
from mpnb.ipython.tracking import RunningCell, Tracker, background_cells
from mpnb.namespace import syntax
from mpnb.namespace.cells import ASYNC_CELL, Cell, record
from mpnb.state import own_files
from mpnb.state.modules import late


class _Part(NamedTuple):
    """The top-level statements of one cell of the script."""

    first_line: int
    statements: list[ast.stmt]


class ScriptShell:
    """Stands in for IPython's shell, with the little of it that mpnb's magics need."""

    @property
    def user_ns(self) -> dict[str, object]:
        return host.main_namespace

    user_global_ns = user_ns

    def ev(self, expression: str) -> object:
        return eval(expression, host.main_namespace)


def _source(namespace: dict[str, object]) -> str:
    """Return the script's text, or "" if it is in neither a file nor a `-c` option."""
    if isinstance(file := namespace.get("__file__"), str):
        return "".join(linecache.getlines(file, namespace))
    # Under `python -c CODE ARG…`, the code comes just before the script's own arguments.
    return sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-c"] else ""


def _begins_cell(node: ast.stmt) -> bool:
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and syntax.dotted(call.func) == ("mpnb", "script", "cell")


def _divide(source: str) -> list[_Part]:
    """Split the script at each call of `mpnb.script.cell`.

    A cell that `mpnb export` wrapped in an `async def` is unwrapped.
    """
    parts = [_Part(0, [])]
    with (
        log.ignoring(SyntaxError, ValueError, RecursionError, doing="reading the script"),
        warnings.catch_warnings(action="ignore"),  # Python has given them already.
    ):
        for node in ast.parse(source).body:
            if _begins_cell(node):
                parts.append(_Part(node.lineno, []))
            elif isinstance(node, ast.AsyncFunctionDef) and node.name.startswith(ASYNC_CELL):
                parts[-1].statements.extend(n for n in node.body if not isinstance(n, ast.Global))
            else:
                parts[-1].statements.append(node)
    return parts


def _success(running: RunningCell) -> SimpleNamespace:
    """Return what IPython would say of a cell that has run to its end."""
    info = SimpleNamespace(raw_cell=running.text)
    return SimpleNamespace(info=info, success=True, error_in_exec=None, error_before_exec=None)


class ScriptTracker(Tracker):
    """A tracker that hears of cells from `mpnb.script.cell`, and not from IPython."""

    def __init__(self) -> None:
        super().__init__(ScriptShell())
        self.is_on = False
        self.number: int | None = None  # The number that the running cell had in the notebook.
        self._text = ""
        self._ahead: list[_Part] = []  # The cells that have not begun.

    def start(self) -> None:
        """Record the cells that ran before mpnb was enabled, and begin the current one."""
        host.main_namespace = vars(sys.modules["__main__"])
        self._text = _source(host.main_namespace)
        self._ahead = _divide(self._text)
        self.is_on = True
        line, part = self._line(), self._ahead.pop(0)
        while self._ahead and self._ahead[0].first_line <= line:
            cell = self._record(part, None)
            self._read(part.statements)
            record.end(cell)
            part = self._ahead.pop(0)
        self._begin(part)
        # Only what has run can have changed a library behind mpnb's back.
        self._read([node for node in part.statements if node.lineno <= line])
        own_files.note_early_imports()
        late.note_early_use()
        self._read([node for node in part.statements if node.lineno > line])

    def stop(self) -> None:
        self.is_on = False
        while self.running:
            self._end(self.running.pop(), succeeded=False)

    def next_cell(self, number: int) -> None:
        """End the running cell as IPython's event would, and begin the next."""
        self.number = number
        if not self.is_on:
            return
        self._after_cell(_success(self.running[-1]))
        line, part = self._line(), _Part(0, [])
        while self._ahead and self._ahead[0].first_line <= line:
            part = self._ahead.pop(0)
        self._begin(part)
        self._read(part.statements)
        for cells in background_cells:
            cells.warn_of_early_use(ast.Module(part.statements, []))

    def end_last_cell(self) -> None:
        """End the running cell, and prepare nothing for another. What follows is an empty cell."""
        if self.is_on:
            running = self.running.pop()
            try:
                self._finish_cell(running, _success(running))
            finally:
                self._begin(_Part(0, []))

    def end_at_exit(self) -> None:
        """End the cell that the script has left by an error or by `sys.exit`."""
        for running in self.running:
            running.error = getattr(sys, "last_value", None) or SystemExit()
        self.stop()

    def _fail_cell(self, result: object, error: BaseException) -> None:
        raise error

    def _line(self) -> int:
        """Return the line that the script's top level is running, or 0 before it begins."""
        lines = [
            line
            for frame, line in traceback.walk_stack(sys._getframe())
            if frame.f_globals is host.main_namespace
        ]
        return lines[-1] if lines else 0

    def _record(self, part: _Part, number: int | None) -> Cell:
        cell = record.begin(number, functools.partial(str, self._text))
        cell.parsed = part.statements
        return cell

    def _begin(self, part: _Part) -> None:
        cell = self._record(part, self.number)
        record.script = host.main_namespace.get("__file__")
        running = RunningCell(f"line {part.first_line}", None, cell, host.origin)
        self.running.append(running)
        host.origin = Origin()
        host.origin.cell = self.number
        running.at_end.append(journal.cell_began(host.origin, running.text))

    def _read(self, statements: list[ast.stmt]) -> None:
        with log.ignoring(RecursionError, doing="reading the script"):
            record.read(ast.Module(statements, []))


# A process runs one script, so it has one tracker. Unloading mpnb stops it, but keeps its `number`.
tracker = ScriptTracker()
