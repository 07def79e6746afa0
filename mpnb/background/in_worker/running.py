"""Runs a background cell's code, as a kernel would run it."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import sys
import threading
from typing import Any

from mpnb.background.compiling import CompiledCell
from mpnb.background.in_worker.returns import Variables, flush_files
from mpnb.background.protocol import Report
from mpnb.base.host import Origin, host
from mpnb.namespace import bytecode
from mpnb.namespace.cells import record
from mpnb.output import display
from mpnb.serialize.calls import Call
from mpnb.system import lead_descendants
from mpnb.waits import waiting


class _WorkersCell(Origin):
    """The cell as the worker sees it, which lets its own jobs show their progress line."""

    @property
    def can_clear(self) -> bool:
        return display.is_rich()

    def send(self, kind: str, content: dict[str, object]) -> None:
        display.show(kind, content)


def _progress_line() -> Any:
    from mpnb.monitor import progress_line  # Late, as it would slow the start of every cell.

    return progress_line


def _note_wait(origin: Origin, seconds: float) -> None:
    _progress_line().note_wait(origin, seconds)


class CellRun:
    """The task that runs a background cell. `saving` are the arguments of its `%%checkpoint`."""

    def __init__(
        self, name: str, cell: CompiledCell, asked_for: list[str], saving: tuple[str, Any] | None
    ) -> None:
        # This is unpickled first, which spares the worker a request for the cell's text.
        files = [statement.__code__.co_filename for statement in cell.statements[:1]]
        self._source = [Call(bytecode.adopt_source, bytecode.source_of(file)) for file in files]
        self.__name__, self._cell, self._asked_for, self._saving = name, cell, asked_for, saving

    def __call__(self) -> Report | None:
        __tracebackhide__ = True
        if not host.in_worker:  # `%mpnb debug` is running it again.
            self._run()
            return None
        lead_descendants()
        host.origin = host.origins[threading.get_ident()] = _WorkersCell()
        waiting.on_wait[:] = [_note_wait]
        record.imports |= dict.fromkeys(self._cell.modules)  # For the workers that it starts.
        variables = Variables(self._cell, self._asked_for)
        try:
            self._run()
        finally:
            if host.origin.pinned:
                _progress_line().finish(host.origin)
            _show_figures()
            flush_files()
        return variables.send_back(self._cell.modules)

    def _run(self) -> None:
        __tracebackhide__ = True
        value = None
        with contextlib.ExitStack() as stack:
            if self._saving:
                from mpnb.checkpoints.block import checkpoint

                stack.enter_context(checkpoint(*self._saving))
            runner = None
            for statement in self._cell.statements:
                value = eval(statement.__code__, host.main_namespace)
                if statement.__code__.co_flags & inspect.CO_COROUTINE:
                    import asyncio

                    runner = runner or stack.enter_context(asyncio.Runner())
                    value = runner.run(value)
        if self._cell.shows_value and value is not None:
            vars(builtins)["display"](value)


def _show_figures() -> None:
    """Show the figures that the cell has left open, and close them, as a notebook does."""
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        if pyplot.get_fignums() and display.is_rich():
            pyplot.show()
        pyplot.close("all")
