"""Keeps the list of background cells: starts them, binds their variables, and waits for them."""

from __future__ import annotations

import ast
import os
import sys
from typing import Any

from mpnb.background.compiling import CompiledCell
from mpnb.background.in_kernel.binding import names_text
from mpnb.background.in_kernel.job import BackgroundCell
from mpnb.background.in_worker.running import CellRun
from mpnb.base import journal
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.namespace import serials, syntax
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
    key: str, code: CompiledCell, asked_for: list[str], saving: tuple[str, Any] | None = None
) -> None:
    """Start a cell, unless it is running already. `key` says which cell it is."""
    __tracebackhide__ = True
    if unknown := [n for n in asked_for if not (serials.is_user_name(n) or n in code.assigns)]:
        raise NameError(f"%%background was asked to return `{unknown[0]}`, which is not defined.")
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
    read: set[str] = set()
    bound: set[str] = set()
    for node in getattr(tree, "body", ()):
        if _waits(node):
            break
        if not isinstance(node, ast.Assign | ast.AugAssign):  # Such as a loop, with its variable.
            bound |= syntax.names_bound(node)
        read |= syntax.names_read_at_once(node) - bound
        bound |= syntax.names_bound(node)
    tell_of_unreturned(read)


def tell_of_unreturned(names: set[str]) -> None:
    for cell in _cells:
        if early := sorted(cell.awaited(names)):
            state = "has only just ended" if cell.ended.is_set() else "is still running"
            journal.say(
                f"{cell.name} {state}, and has not yet returned {names_text(early)}. "
                "To wait for it: %mpnb wait"
            )


def _waits(node: ast.stmt) -> bool:
    """Whether a statement has `%mpnb wait` in it."""
    texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
    return syntax.uses_shell(node) and any(str(text).split()[:1] == ["wait"] for text in texts)
