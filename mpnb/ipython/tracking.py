"""Follows the shell from cell to cell.

As a cell begins, the tracker records its code and makes it the place for its workers' output. As it
ends, the tracker flushes that output, frees what is no longer needed, and has processes started
ahead if the notebook looks likely to need workers.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from mpnb.base import deferred, journal, log
from mpnb.base.host import Origin, host
from mpnb.base.patching import patcher
from mpnb.base.start_methods import start_method
from mpnb.ipython.numbering import cell_numbers
from mpnb.ipython.origins import CellOrigin
from mpnb.namespace.cells import Cell, record
from mpnb.state import own_files
from mpnb.state.modules import baseline, import_hook, late

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from mpnb.background.in_kernel.job import BackgroundCell
    from mpnb.ipython.runtime import Runtime

    class BackgroundCells(Protocol):
        """The module `mpnb.background.in_kernel.cells`, which is imported on first use."""

        def running(self) -> list[BackgroundCell]: ...

        def bind_finished(self) -> None: ...

        def wait(self) -> None: ...

        def warn_of_early_use(self, tree: ast.AST) -> None: ...

        def tell_of_unreturned(self, names: set[Any]) -> None: ...

        def tell_of_unloading(self) -> None: ...


# `mpnb.background.in_kernel.cells`, once there has been such a cell. It is kept across unloading.
background_cells: list[BackgroundCells] = []


@dataclass(eq=False, repr=False)
class RunningCell:
    """A cell that has begun, and not yet ended."""

    text: str
    cell_id: str | None
    cell: Cell
    outer_origin: Origin  # Where output went before. It is restored if this cell is nested.
    is_hidden: bool = False  # The front end runs it for itself, as VS Code does to list variables.
    error: BaseException | None = None  # What it raised, once it has ended.
    # Each is called as the cell ends, last first, and told whether it succeeded.
    at_end: list[Callable[[bool], object]] = field(default_factory=list)


class Tracker:
    """Listens to one shell's events, and keeps the cells that are running.

    It is also an AST transformer that changes nothing, so that no cell has to be parsed twice.
    """

    # The first cell of the history that no tracker has seen. It is kept across unloading.
    _history_read = 1

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self.runtime: Runtime | None = None  # From the first use of anything to do with workers.
        self._running: dict[int, list[RunningCell]] = {}  # By thread.
        self._warmed_at = -1  # The revision of the record of cells at the last warm-up.

    @property
    def running(self) -> list[RunningCell]:
        """The cells that this thread is running, outermost first.

        Other subshells run their cells at the same time, in other threads.
        """
        return self._running.setdefault(threading.get_ident(), [])

    @property
    def is_busy(self) -> bool:
        """Whether any thread is running a cell."""
        return any(list(self._running.values()))

    def start(self) -> None:
        """Record the cells that ran before mpnb was loaded, and listen for the next ones."""
        shell = self.shell
        host.main_namespace, host.hidden = shell.user_global_ns, shell.user_ns_hidden
        host.cell_numbers = cell_numbers(shell)
        history = shell.history_manager.input_hist_parsed
        for number, source in list(enumerate(history))[Tracker._history_read :]:
            cell = record.begin(number, functools.partial(str, source))
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                record.read(ast.parse(source))
            record.end(cell)
        own_files.note_early_imports()
        late.note_early_use()
        host.origin = CellOrigin(shell, len(history) - 1)
        last = len(shell.ast_transformers)
        patcher.insert("the shell's AST transformers", lambda: shell.ast_transformers, last, self)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def stop(self) -> None:
        shell = self.shell
        Tracker._history_read = len(shell.history_manager.input_hist_parsed)
        shell.events.unregister("pre_run_cell", self._before_cell)
        shell.events.unregister("post_run_cell", self._after_cell)
        for running in list(self._running.values()):
            while running:
                self._end(running.pop(), succeeded=False)
        host.origins.clear()
        self._release_values()  # No event will report the end of the cell that is unloading mpnb.

    def visit(self, tree: ast.AST) -> ast.AST:
        """Record a cell's syntax tree. IPython calls this, as it does for any AST transformer."""
        if self.running and not self.running[0].is_hidden:  # A silent request has no cell.
            with log.ignoring(RecursionError, doing="reading a cell"):
                record.read(tree)
                for cells in background_cells:
                    cells.warn_of_early_use(tree)
            if record.looks_parallel:  # So that the first workers need not wait for it.
                deferred.load()
        return tree

    def _before_cell(self, info: Any) -> None:
        shell, text = self.shell, info.raw_cell
        # IPython's versions advance `execution_count` at different moments, so use the history.
        number = len(shell.history_manager.input_hist_parsed)
        if not info.store_history:
            number -= 1
        cell = record.begin(number, functools.cache(lambda: shell.transform_cell(text)))
        running = RunningCell(text, getattr(info, "cell_id", None), cell, host.origin)
        if not (info.store_history or self.running):
            running.is_hidden = _is_front_end_request(shell, running)
        self.running.append(running)
        host.origin = host.origins[threading.get_ident()] = CellOrigin(shell, number)
        running.at_end.append(journal.cell_began(host.origin, running.cell_id or text))
        self._bind_background_cells(running)

    def _bind_background_cells(self, beginning: RunningCell | None = None) -> None:
        """Bind the variables of background cells that have ended, unless a cell is running."""
        running = [cell for cells in list(self._running.values()) for cell in cells]
        if running in ([], [beginning]) and not (beginning and beginning.is_hidden):
            for cells in background_cells:
                cells.bind_finished()

    def _after_cell(self, result: object) -> None:
        import_hook.drop_series()  # An interrupt may have fallen between two imports.
        text = getattr(getattr(result, "info", None), "raw_cell", None)
        if self.running and (result is None or self.running[-1].text == text):
            running = self.running.pop()
            self._finish_cell(running, result)
            if running.is_hidden:
                return
        elif self.runtime:  # The cell's start was not seen, as for the one that loaded mpnb.
            self.runtime.flush_output()
        self._bind_background_cells()
        own_files.watch_modules()
        self._release_values()
        self._warm_up()
        if self.runtime:
            self.runtime.release_blocks()

    def _release_values(self) -> None:
        """Let go of the values that the notebook has deleted or rebound."""
        if self.runtime:
            self.runtime.release_values()
        baseline.release()

    def _finish_cell(self, running: RunningCell, result: Any) -> None:
        """Note how a cell ended, flush its workers' output, and stop sending output to it."""
        error = running.error = (result and result.error_in_exec) or None
        if error or (result and result.error_before_exec):
            running.cell.failed_at = _line_in_cell(error)
        if isinstance(error, NameError) and _frames_in_cells(error) > 1:
            for cells in background_cells:  # The cell's own text did not show this use.
                cells.tell_of_unreturned({error.name})
        if self.runtime:
            self.runtime.finish_cell(error)
        try:
            self._end(running, succeeded=bool(result and result.success))
        # As when a checkpoint's last commit fails, or the wait for a cluster's work is broken off.
        except (OSError, ValueError, KeyboardInterrupt) as failure:
            self._fail_cell(result, failure)
        if self.running:
            host.origin = host.origins[threading.get_ident()] = running.outer_origin
        else:
            self._leave_thread()

    def _fail_cell(self, result: Any, error: BaseException) -> None:
        """Make a cell that has run to its end count as failed."""
        result.error_in_exec = error
        self.shell.showtraceback((type(error), error, None))

    @staticmethod
    def _leave_thread() -> None:
        """Give other threads' work to a cell that is still running, or else to this one."""
        ended = host.origins.pop(threading.get_ident(), host.origin)
        host.origin = next(reversed(host.origins.copy().values()), ended)

    def _end(self, running: RunningCell, *, succeeded: bool) -> None:
        record.end(running.cell)
        with contextlib.ExitStack() as actions:  # Each runs, even if another raises.
            for action in running.at_end:
                actions.callback(action, succeeded)

    def _expects_workers(self) -> bool:
        is_spawned = record.looks_parallel and start_method() != "fork"
        return is_spawned or record.looks_like_joblib or bool(self.runtime and self.runtime.is_warm)

    def _prepare_workers(self, importing: str | None = None) -> None:
        deferred.load()
        if self.runtime:
            self.runtime.warm_up(importing)

    def _warm_up(self) -> None:
        """Have processes started ahead, if workers are expected and the cells have changed."""
        if self._warmed_at != record.revision and self._expects_workers():
            self._warmed_at = record.revision
            self._prepare_workers()

    def before_library_import(self, library: str) -> None:
        """Have the processes that are started ahead import a library while the notebook does.

        Under Run All there is no pause in which to catch up with the notebook's imports.
        """
        if self._expects_workers() and threading.current_thread() is threading.main_thread():
            self._warmed_at = -1
            self._prepare_workers(library)

    def method_changed(self) -> None:
        """Warm up again after this cell, because the start method has changed."""
        self._warmed_at = -1


def _is_front_end_request(shell: InteractiveShell, running: RunningCell) -> bool:
    """Whether a request that is kept out of the history is the front end's own.

    A notebook's cell would have an id. A request that begins with a magic counts as the user's too.
    """
    return bool(getattr(shell, "kernel", None)) and not (running.cell_id or "%" in running.text[:2])


def _frames_in_cells(error: BaseException) -> int:
    frames = traceback.walk_tb(error.__traceback__)
    return sum(frame.f_code.co_filename in host.cell_numbers for frame, _ in frames)


def _line_in_cell(error: BaseException | None) -> int:
    """Return the line of the cell at which an error was raised, or 1 if that is not known."""
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    return next(
        (line for frame, line in frames if frame.f_code.co_filename in host.cell_numbers), 1
    )
