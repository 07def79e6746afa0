"""Lends the cell's input box to a task's debugger, and hooks `breakpoint()` in the kernel."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from mpnb.base.patching import Stock, patcher
from mpnb.fallback import switch
from mpnb.output.in_kernel.pump import pump
from mpnb.output.prompts import Keyboard, NoLine, console, is_default_hook

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from mpnb.ipython.tracking import Tracker


class _CellKeyboard(Keyboard):
    """The input box of the running cell.

    It speaks Jupyter's protocol itself, because the kernel's own `input` cannot be cancelled.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self.takes_input = bool(kernel._allow_stdin)
        self._request = kernel.get_parent("shell")
        self._client = kernel._parent_ident["shell"]

    def _receive(self) -> Any:
        return self._kernel.session.recv(self._kernel.stdin_socket)[1]

    def open(self, prompt: str) -> None:
        sys.stdout.flush()
        while self._receive():  # Discard replies to prompts that were cancelled.
            pass
        kernel = self._kernel
        content = {"prompt": prompt, "password": False}
        kernel.session.send(
            kernel.stdin_socket, "input_request", content, self._request, ident=self._client
        )

    def poll(self) -> str | NoLine:
        if not (reply := self._receive()):
            return NoLine.NOT_YET
        line = str(reply["content"].get("value", ""))
        return "EOF" if line == "\x04" else line


def _input_in_turn(stock: Stock, *arguments: object, **options: object) -> object:
    """Make the cell's own `input` wait until no task is using the input box."""
    __tracebackhide__ = True
    with console.borrowed():
        return stock(*arguments, **options)


class Breakpoints:
    """Hands each cell's input box to the console, and keeps mpnb's `breakpoint()` hook in place."""

    def __init__(self, shell: InteractiveShell, tracker: Tracker) -> None:
        self._shell, self._tracker = shell, tracker
        self._kernel: Any = getattr(shell, "kernel", None)
        self._stock_hook = sys.breakpointhook
        # Whether the hook acts outside single-process mode too, as it must for `%mpnb debug`.
        self.in_force = False

    def start(self) -> None:
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)
        if self._kernel:
            in_turn = functools.partial(_input_in_turn, self._kernel._input_request)
            patcher.set(self._kernel, "_input_request", in_turn)
            patcher.record("sys.breakpointhook", self._restore_hook)
        self._before_cell()

    def stop(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        console.interrupt()
        console.begin_cell(None)

    def _before_cell(self, _info: object = None) -> None:
        console.begin_cell(_CellKeyboard(self._kernel) if self._kernel else Keyboard())
        if not self._kernel or self._is_attached():
            self._restore_hook()
        elif sys.breakpointhook != self._hook and is_default_hook(sys.breakpointhook):
            self._stock_hook, sys.breakpointhook = sys.breakpointhook, self._hook

    def _after_cell(self, result: object = None) -> None:
        if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
            console.interrupt()
        if self._tracker.is_busy:
            return
        was_debugging = console.is_taken()
        try:
            console.end_cell()
        except KeyboardInterrupt:
            console.interrupt()
            console.end_cell()
        if was_debugging:
            pump.before_cell_ends()

    def _is_attached(self) -> bool:
        """Whether JupyterLab's debugger, or an editor's, is attached to the kernel."""
        debugpy = sys.modules.get("debugpy")
        is_started = getattr(getattr(self._kernel, "debugger", None), "is_started", None)
        if is_started is not None:
            return bool(is_started)
        return bool(debugpy and debugpy.is_client_connected())

    def _restore_hook(self) -> None:
        if sys.breakpointhook == self._hook:
            sys.breakpointhook = self._stock_hook

    def _hook(self, *arguments: Any, **options: Any) -> Any:
        """Open mpnb's debugger at a `breakpoint()`, while tasks are run in the kernel.

        debugpy's hook would do nothing, unless a debugger is attached. At other times the call is a
        cell's own, and is left to the stock hook.
        """
        if self._is_attached() or not (switch.is_on() or self.in_force):
            return self._stock_hook(*arguments, **options)
        if os.environ.get("PYTHONBREAKPOINT") == "0":
            return None
        from mpnb.output import debugger

        return debugger.set_trace(sys._getframe(1), options.get("header"))
