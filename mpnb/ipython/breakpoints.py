"""The kernel's part in debugging a task: its keyboard, and `breakpoint()` under the fallback."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from mpnb.base.patching import Stock, patcher
from mpnb.fallback import switch
from mpnb.output.in_kernel.pump import pump
from mpnb.output.in_worker.like_a_cell import is_default_hook
from mpnb.output.prompts import Keyboard, NoLine, console

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from mpnb.ipython.tracking import Tracker


class _CellKeyboard(Keyboard):
    """The input box of the running cell. The kernel's own `input` could not be called off."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self.takes_input = kernel, bool(kernel._allow_stdin)
        self._request, self._client = kernel.get_parent("shell"), kernel._parent_ident["shell"]

    def _receive(self) -> Any:
        return self._kernel.session.recv(self._kernel.stdin_socket)[1]

    def open(self, prompt: str) -> None:
        sys.stdout.flush()
        while self._receive():  # Replies to prompts that were called off.
            pass
        kernel, content = self._kernel, {"prompt": prompt, "password": False}
        kernel.session.send(
            kernel.stdin_socket, "input_request", content, self._request, ident=self._client
        )

    def poll(self) -> str | NoLine:
        if not (reply := self._receive()):
            return NoLine.NOT_YET
        line = str(reply["content"].get("value", ""))
        return "EOF" if line == "\x04" else line


def _input_in_turn(stock: Stock, *arguments: Any, **options: Any) -> Any:
    __tracebackhide__ = True
    with console.borrowed():
        return stock(*arguments, **options)


class Breakpoints:
    def __init__(self, shell: InteractiveShell, tracker: Tracker) -> None:
        self._shell, self._tracker = shell, tracker
        self._kernel: Any = getattr(shell, "kernel", None)
        self._stock_hook = sys.breakpointhook
        self.in_force = False  # With the fallback off too, as it is for `%mpnb debug`.

    def start(self) -> None:
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)
        if self._kernel:
            in_turn = functools.partial(_input_in_turn, self._kernel._input_request)
            patcher.set(self._kernel, "_input_request", in_turn)
            patcher.record("sys.breakpointhook", self._give_hook_back)
        self._before_cell()

    def stop(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        console.interrupt()
        console.begin_cell(None)

    def _before_cell(self, _info: object = None) -> None:
        console.begin_cell(_CellKeyboard(self._kernel) if self._kernel else Keyboard())
        if not self._kernel or self._is_attached():
            self._give_hook_back()
        elif sys.breakpointhook != self._hook and is_default_hook(sys.breakpointhook):
            self._stock_hook, sys.breakpointhook = sys.breakpointhook, self._hook

    def _after_cell(self, result: Any = None) -> None:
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
        """JupyterLab's debugger, or an editor's."""
        debugpy = sys.modules.get("debugpy")
        is_started = getattr(getattr(self._kernel, "debugger", None), "is_started", None)
        return bool(debugpy and debugpy.is_client_connected() if is_started is None else is_started)

    def _give_hook_back(self) -> None:
        if sys.breakpointhook == self._hook:
            sys.breakpointhook = self._stock_hook

    def _hook(self, *arguments: Any, **options: Any) -> Any:
        """debugpy's does nothing unless a debugger is attached. A cell's own line is left to it."""
        if self._is_attached() or not (switch.is_on() or self.in_force):
            return self._stock_hook(*arguments, **options)
        if os.environ.get("PYTHONBREAKPOINT") == "0":
            return None
        from mpnb.output import debugger

        return debugger.set_trace(sys._getframe(1), options.get("header"))
