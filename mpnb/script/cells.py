"""Does for an exported script what a kernel does for each cell, and provides mpnb's own magics."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import sys
import tempfile
import traceback
from collections.abc import Awaitable, Iterator
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING

from mpnb import fallback
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.fallback import switch
from mpnb.ipython import activation, long_runs
from mpnb.ipython.tracking import RunningCell, background_cells
from mpnb.script.magics import INLINE_BACKEND, expand
from mpnb.script.tracking import tracker

if TYPE_CHECKING:
    import asyncio

# The working folder at the first cell, as the only item. `be_like_a_kernel` sets it, and nothing
# clears it.
_start_folder: list[str] = []


def cell(number: int) -> None:
    """Begin the notebook's cell of this number.

    The last cell's figures close, and living pools will catch up with what it changed.
    """
    if tracker.number is None:
        be_like_a_kernel()
    follow_working_folder()
    if inline := sys.modules.get(INLINE_BACKEND.removeprefix("module://")):
        inline.flush_figures()
    tracker.next_cell(number)


def end() -> None:
    """End the last cell, which closes its checkpoint or cluster, and wait for the background cells.

    An exit handler could not do this, as it has no say in the exit status.
    """
    tracker.end_last_cell()
    wait_for_background_cells()


def wait_for_background_cells() -> None:
    """Wait for them all, and exit with status 1 if one has failed."""
    try:
        for cells in background_cells:
            cells.wait()
    except (Exception, SystemExit) as error:  # The cell has shown its traceback already.
        notes = getattr(error, "__notes__", [])
        sys.exit("\n".join([f"mpnb: a background cell failed: {one_line(error)}", *notes]))


def be_like_a_kernel() -> None:
    """Give this process a kernel's plotting backend, import path and `__main__`."""
    os.environ.setdefault("MPLBACKEND", INLINE_BACKEND)  # `plt.show()` must not wait for anyone.
    sys.path.insert(1, "")
    _start_folder[:] = [os.path.realpath(os.curdir)]
    follow_working_folder()
    tempfile.gettempdir()  # A kernel has chosen its own before the first cell.
    main = sys.modules["__main__"]
    if main.__spec__ is None:  # With this name, a worker started without mpnb does not run it.
        main.__spec__ = ModuleSpec("__main__", None)


def follow_working_folder() -> None:
    """Put the working folder first on `sys.path`, once the script should use it.

    A kernel imports from its working folder, and so after `%cd` no longer from the notebook's. A
    script that is run from elsewhere looks beside itself first, until it changes folder.
    """
    with contextlib.suppress(OSError):
        here = os.path.realpath(os.curdir)
        is_like_a_kernels = here != _start_folder[0] or here == os.path.realpath(sys.path[0])
        if is_like_a_kernels and sys.path[1:2] == [""]:
            sys.path[:2] = "", sys.path[0]


def display(value: object) -> None:
    """Show the value that a cell ends with, whatever the notebook means by `display`."""
    import IPython.display

    IPython.display.display(value)


def _running(magic: str) -> RunningCell:
    """Return the cell that is running, or raise if mpnb is off."""
    if not tracker.is_on:
        raise RuntimeError(f"{magic} needs mpnb: call mpnb.enable() before it.")
    return tracker.running[-1]


def spawn_safe(arguments: str = "") -> None:
    """Do what `%%spawn_safe ARGUMENTS` does, for the cell that this call begins."""
    from mpnb.ipython import spawn_safe

    spawn_safe.begin(arguments, _running("%%spawn_safe"))


def single_process() -> None:
    """Do what `%%single_process` does, for the rest of this cell."""
    running = _running("%%single_process")
    block = fallback.single_process()
    running.at_end.append(lambda _: block.__exit__())


def checkpoint(arguments: str) -> None:
    """Do what `%%checkpoint ARGUMENTS` does, for the rest of this cell."""
    long_runs.begin_checkpoint(expand(arguments), _running("%%checkpoint"))


def cluster(expression: str = "") -> None:
    """Do what `%%cluster EXPRESSION` does, for the rest of this cell."""
    long_runs.begin_cluster(expression, _running("%%cluster"))


def background(names: str, code: str, *, checkpoint: str | None = None) -> None:
    """Do what `%%background NAMES` does with a cell of this code, and perhaps `%%checkpoint`."""
    running = _running("%%background")
    saving = None if checkpoint is None else expand(checkpoint)
    file = long_runs.cache_script_cell(code, tracker.number)
    if not switch.is_on():
        long_runs.start_background(file + code, names, code, file, saving)
        return
    if saving is not None:
        long_runs.begin_checkpoint(saving, running)
    compiled = compile(code, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if coroutine := eval(compiled, host.main_namespace):
        run_async(coroutine)


def command(line: str = "") -> None:
    """Run `%mpnb LINE`."""
    from mpnb.ipython.commands import Commands
    from mpnb.ipython.magics import split_first_word

    _running("%mpnb")
    Commands(tracker.shell, tracker).run(*split_first_word(line))


def unload() -> None:
    """Turn mpnb off, as `%unload_ext mpnb` does."""
    from mpnb.ipython import spawn_safe

    spawn_safe.remove_all()
    activation.undo.close()


@contextlib.contextmanager
def may_fail() -> Iterator[None]:
    """Print an exception from the block and go on, for a cell tagged `raises-exception`."""
    try:
        yield
    except Exception as error:
        frames = error.__traceback__
        traceback.print_exception(type(error), error, frames and frames.tb_next)


@functools.cache
def _loop(_pid: int) -> asyncio.AbstractEventLoop:
    """Return this process's event loop. It is cached by pid, so a forked child makes its own."""
    import asyncio

    return asyncio.new_event_loop()


def run_async(cell: Awaitable[object]) -> None:
    """Run a cell that awaits.

    All such cells share one event loop, so a task or a connection outlives its cell.
    """
    _loop(os.getpid()).run_until_complete(cell)
