"""Runs pdb for a task, in a worker or under the fallback, with its prompt in the cell."""

from __future__ import annotations

import io
import linecache
import multiprocessing
import os
import pdb
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, Any

from mpnb.base.errors import message
from mpnb.base.host import host, place
from mpnb.channel import messaging
from mpnb.output import display, prompts
from mpnb.output.prompts import NoLine
from mpnb.output.tracebacks import is_plumbing
from mpnb.state.receiver import asking_builtins

if TYPE_CHECKING:
    from types import TracebackType


# The standard library's own class. ipykernel replaces `pdb.Pdb` with IPython's subclass, which
# reads the kernel's socket.
_Pdb: Any = next(base for base in pdb.Pdb.__mro__ if base.__module__ == "pdb")


class _NoLine(BaseException):
    """Breaks out of the prompt when no line will come.

    It is no `Exception`, as neither pdb nor the expression that it is evaluating may catch it.
    """


class _Terminal(io.StringIO):
    """pdb's stdin and stdout. Output is held until the prompt, so none shows out of turn."""

    def __init__(self, stop: prompts.Stop) -> None:
        super().__init__()
        self.stop = stop

    def _take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        display.flush()
        return text

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        request, line = prompts.ReadLine(self.stop, self._take()), None
        try:
            while line is None or line is NoLine.NOT_YET:
                line = request.answer_for(None)
        except KeyboardInterrupt as interrupt:
            raise _NoLine(interrupt) from None
        if isinstance(line, NoLine):
            raise _NoLine(line)
        return f"{line}\n"

    def leave(self, *, has_quit: bool) -> None:
        prompts.Leave(self.stop, self._take(), has_quit).answer_for(None)


class _Debugger(_Pdb):  # type: ignore[misc]
    def __init__(self, stop: prompts.Stop) -> None:
        self._terminal = _Terminal(stop)
        self._is_continuing = False  # Whether the last command was to continue.
        self._is_at_end = False  # Whether the task's outermost frame is returning.
        super().__init__(
            stdin=self._terminal, stdout=self._terminal, skip=["mpnb.*"], nosigint=True
        )

    def canonic(self, filename: str) -> str:
        """Leave a cell's name alone. On Windows, pdb would lower its case and lose the source."""
        return filename if filename in linecache.cache else str(super().canonic(filename))

    def format_stack_entry(
        self, entry: tuple[FrameType, int], *rest: object, **options: object
    ) -> str:
        text: str = super().format_stack_entry(entry, *rest, **options)
        filename, line = entry[0].f_code.co_filename, entry[1]
        if filename in host.cell_numbers:
            return text.replace(f"{filename}({line})", f"{place(filename, line)}, in ", 1)
        return text

    def get_stack(
        self, frame: FrameType | None, traceback: TracebackType | None
    ) -> tuple[list[object], int]:
        """Return only the frames from the task down."""
        stack, index = super().get_stack(frame, traceback)
        above = [is_plumbing(each.f_code.co_filename) for each, _ in stack[:index]]
        first = max((n + 1 for n, is_hidden in enumerate(above) if is_hidden), default=0)
        return stack[first:], index - first

    def set_continue(self) -> None:
        self._is_continuing = True
        super().set_continue()

    def user_return(self, frame: FrameType, value: object) -> None:
        self._is_at_end = frame.f_back is None or is_plumbing(frame.f_back.f_code.co_filename)
        super().user_return(frame, value)
        self._is_at_end = False

    def interaction(self, frame: FrameType, traceback: TracebackType | None) -> None:
        """Run the prompt, and give up the turn if the task then goes on or quits."""
        if self._is_continuing:  # To a breakpoint that was set at the prompt.
            self._terminal.stop = self._terminal.stop._replace(since=time.time())
        self._is_continuing = False
        if host.in_worker:  # The user may name any global.
            host.main_namespace["__builtins__"] = asking_builtins()
        try:
            super().interaction(frame, traceback)
        except _NoLine as reason:
            self.set_quit()
            self._terminal.leave(has_quit=False)
            if error := self._error_for(reason.args[0]):
                raise error from None
            return
        finally:
            for slot in prompts.slots:
                slot.paused = 0
        if self._is_at_end and not self.quitting:
            self.set_continue()  # There is no more of the task to step through.
        if self._is_continuing or self.quitting:
            self._terminal.leave(has_quit=self.quitting)

    def _error_for(self, reason: object) -> BaseException | None:
        """Choose the error for a prompt that got no line. With None, pdb raises `BdbQuit`."""
        if isinstance(reason, KeyboardInterrupt):
            return KeyboardInterrupt()
        if reason is NoLine.NO_INPUT:
            text = message(
                f"The breakpoint at {self._terminal.stop.place} cannot open the debugger, "
                "as this front end takes no input.",
                to_fix_it="run it in JupyterLab, Notebook, VS Code or a terminal,\n"
                "or skip breakpoints: set the environment variable PYTHONBREAKPOINT to 0",
            )
            return RuntimeError(text)
        return None


def set_trace(frame: FrameType, header: str | None = None) -> None:
    """Stop in `frame`, as `pdb.set_trace` does."""
    name = multiprocessing.current_process().name
    name = f"{name} (pid {os.getpid()})" if messaging.parent() else threading.current_thread().name
    where = place(frame.f_code.co_filename, frame.f_lineno)
    debugger = _Debugger(prompts.Stop(os.urandom(8), name, where, time.time()))
    if header is not None:
        debugger.message(header)
    debugger.set_trace(frame)
