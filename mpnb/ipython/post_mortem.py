"""Shortens the traceback of a task's error, and runs the task again for `%mpnb debug`."""

from __future__ import annotations

import functools
import sys
import time
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from mpnb.base.host import host, is_mpnb_file
from mpnb.base.patching import Stock, patcher
from mpnb.output import tracebacks
from mpnb.output.prompts import console
from mpnb.workers import crash

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

# A task's error is raised again in the kernel by a module whose name begins with one of these.
_RAISERS = "mpnb.", "multiprocess", "concurrent.futures.", "joblib."

# The shells whose user knows of `%mpnb debug`. It is kept across unloading, so the hint comes once.
_hinted: weakref.WeakSet[InteractiveShell] = weakref.WeakSet()


def _title(failure: crash.Failure) -> str:
    return failure.description + ("" if failure.cell is None else f" from cell {failure.cell}")


class PostMortem:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._warned_about: crash.Failure | None = None

    def start(self) -> None:
        for name, wrapper in ("showtraceback", _show_briefly), ("_showtraceback", self._add_hint):
            patcher.set(self._shell, name, functools.partial(wrapper, getattr(self._shell, name)))

    def _add_hint(self, stock: Stock, kind: object, error: BaseException, lines: list[str]) -> None:
        """Show a traceback. Below the first that comes from a task, suggest `%mpnb debug`."""
        failure = next(iter(crash.last_failure), None)
        should_join_raise = failure and failure.run_again and self._shell not in _hinted
        if failure and should_join_raise and _is_from_worker(error):
            _hinted.add(self._shell)
            text = f"mpnb: to debug {failure.description} in the kernel, run %mpnb debug"
            lines = [*lines, f"\n{text}"]
        stock(kind, error, lines)

    def debug(self) -> None:
        """Run the latest failure again in the kernel, and open the debugger where it raises.

        If a worker is waiting at a prompt, only wait for that prompt to open.
        """
        if console.has_waiting():  # The prompt opens in any cell that runs for long enough.
            while console.has_waiting():
                time.sleep(0.05)
            return
        if not crash.last_failure:
            raise UsageError("No task or sample has failed yet.")
        [failure] = crash.last_failure
        _hinted.add(self._shell)
        if failure.run_again is None:
            raise UsageError(
                f"The latest failure, {_title(failure)}, cannot be run again by itself. "
                "Put breakpoint() in its code, or run its cell again with %%single_process."
            )
        if failure.crashed and self._warned_about is not failure:
            self._warned_about = failure
            print(
                f"Warning: {_title(failure)} crashed its worker, and may crash this kernel too.",
                "Save your work, then run %mpnb debug again to go ahead.",
                file=sys.stderr,
            )
            return
        print(f"Running the latest failure again in the kernel: {_title(failure)}.")
        try:
            failure.run_again()
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_next and is_mpnb_file(frames.tb_frame.f_code.co_filename):
                frames = frames.tb_next
            shown = type(error), error.with_traceback(frames), frames
            self._shell.showtraceback(shown, tb_offset=0)
            self._shell.debugger(force=True)
        else:
            print(f"In the kernel, {failure.description} ran without an error.")


def _show_briefly(stock: Stock, exc_tuple: Any = None, *rest: object, **options: object) -> object:
    """Show a traceback without the frames that lie between the cell and its task.

    Frames of mpnb or the standard library stay if they are at fault themselves.
    """
    kind, error, entry = exc_tuple or sys.exc_info()
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    is_in_task = type(getattr(error, "__cause__", None)).__name__.endswith("RemoteTraceback")
    # Rebuild the traceback from its innermost frame. Frames may be left out if the error came
    # from a worker, or once a cell's frame has been passed, since the error is then that code's.
    kept, left_out = None, 0
    for entry in reversed(entries):
        filename = entry.tb_frame.f_code.co_filename
        if is_in_task and tracebacks.is_plumbing(filename) and entry is not entries[0]:
            left_out += 1
        else:
            # An interrupt can fall on an instruction that has no line.
            line = entry.tb_lineno or entry.tb_frame.f_code.co_firstlineno
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, line)
            is_in_task |= filename in host.cell_numbers
    return stock((kind, error, kept) if left_out else exc_tuple, *rest, **options)


def _is_from_worker(error: BaseException | None) -> bool:
    """Whether an error is a task's, and not a later one that the cell raised after catching it."""
    traceback = getattr(error, "__traceback__", None)
    while traceback:
        if traceback.tb_frame.f_globals.get("__name__", "").startswith(_RAISERS):
            return isinstance(error, Exception)
        traceback = traceback.tb_next
    return False
