"""Keeps the list of background cells: starts them, binds their variables, and waits for them."""

from __future__ import annotations

import ast
import os
import sys
from types import ModuleType

from mpnb.background.compiling import CompiledCell
from mpnb.background.in_kernel import reading
from mpnb.background.in_kernel.binding import names_text
from mpnb.background.in_kernel.job import BackgroundCell
from mpnb.background.in_worker.running import CellRun
from mpnb.base import journal
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.namespace import serials
from mpnb.output.in_kernel.pump import pump
from mpnb.waits import waiting

_MOST_ENDED = 20  # That are kept, with their output, for `%mpnb wait`.

# Oldest first. One leaves when it has been waited for, or when its cell is run again after its end.
_cells: list[BackgroundCell] = []
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_cells.clear)


def running() -> list[BackgroundCell]:
    return [cell for cell in _cells if not cell.ended.is_set()]


def start(
    key: str,
    tree: ast.Module,
    code: CompiledCell,
    asked_for: list[str],
    saving: tuple[str, object] | None,
) -> None:
    """Start a cell, unless it is running already. `key` says which cell it is."""
    __tracebackhide__ = True
    if unknown := [n for n in asked_for if not (serials.is_user_name(n) or n in code.assigns)]:
        raise NameError(f"%%background was asked to return `{unknown[0]}`, which is not defined.")
    if modules := [n for n in asked_for if isinstance(host.main_namespace.get(n), ModuleType)]:
        raise ValueError(f"%%background cannot return `{modules[0]}`, as it is a module.")
    for earlier in [cell for cell in _cells if cell.key == key]:
        if not earlier.ended.is_set():
            journal.say(
                "this cell is still running in the background, so it was not started again. "
                "To end it, press its Stop button in %mpnb, or run %mpnb stop."
            )
            if host.front_end == "notebook":  # Running it again has emptied the cell.
                earlier.output.move_to(host.origin)
            return
        earlier.bind()
        _cells.remove(earlier)
    warn_of_early_use(tree)
    cell = BackgroundCell(key, code, asked_for)
    cell.start(CellRun(cell.name, code, asked_for, saving), code.reads | set(asked_for))
    _cells.append(cell)


def bind_finished() -> None:
    """Bind the variables of the cells that have ended. Call it only when no cell is running."""
    for cell in list(_cells):
        if cell.ended.is_set():
            cell.bind()
        elif binder := cell.binder:
            binder.catch_up()
    for cell in [cell for cell in _cells if not (cell.binder or cell.error)][:-_MOST_ENDED]:
        _cells.remove(cell)


def stop(job: int) -> bool:
    """Stop the background cell that is this job, and no other. False if it has ended."""
    cells = [cell for cell in running() if cell.progress.id == job]
    for cell in cells:
        cell.stop()
    return bool(cells)


def wait() -> None:
    """Wait for every background cell, bind their variables, and raise the first one's error."""
    __tracebackhide__ = True
    cells = list(_cells)
    for cell in cells:
        if not host.origin.has_shown(cell.output.target):
            cell.output.move_to(host.origin)
        waiting.wait_in_slices(cell.ended.wait, None)
        cell.bind()
    pump.before_cell_ends()
    _cells[:] = [cell for cell in _cells if cell not in cells]
    if errors := [(cell.name, cell.error) for cell in cells if cell.error]:
        (name, error), *others = errors
        error.add_note(f"This comes from {name}.")
        for name, other in others:
            error.add_note(f"{name.capitalize()} has failed too: {one_line(other)}")
        raise error


def warn_of_early_use(tree: ast.AST) -> None:
    """Say so if a cell's code reads a name that a background cell has yet to return."""
    if any(cell.binder for cell in _cells):
        tell_of_unreturned(reading.names_needed(tree))


def tell_of_unreturned(names: set[str]) -> None:
    for cell in _cells:
        if early := sorted(cell.awaited(names)):
            state = "has only just ended" if cell.ended.is_set() else "is still running"
            journal.say(
                f"{cell.name} {state}, and has not yet returned {names_text(early)}. "
                "To wait for it: %mpnb wait"
            )


def tell_of_unloading() -> None:
    for cell in running():
        journal.say(f"{cell.name} goes on running. Its variables come once mpnb is loaded again.")
