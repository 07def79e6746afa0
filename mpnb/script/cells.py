"""For exported scripts: what a kernel does for each cell, and mpnb's own magics."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import traceback
from collections.abc import Awaitable, Iterator
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any

from mpnb import fallback
from mpnb.ipython import activation
from mpnb.ipython.tracking import Running
from mpnb.script.magics import INLINE_BACKEND
from mpnb.script.tracking import tracker

if TYPE_CHECKING:
    import asyncio

_start_folder: list[str] = []


def cell(number: int) -> None:
    """A notebook's cell begins: living pools will catch up, and the last cell's figures close."""
    if tracker.number is None:
        be_like_a_kernel()
    follow_working_folder()
    if inline := sys.modules.get(INLINE_BACKEND.removeprefix("module://")):
        inline.flush_figures()
    tracker.next_cell(number)


def be_like_a_kernel() -> None:
    os.environ.setdefault("MPLBACKEND", INLINE_BACKEND)  # `plt.show()` must not wait for anyone.
    sys.path.insert(1, "")
    _start_folder[:] = [os.path.realpath(os.curdir)]
    follow_working_folder()
    tempfile.gettempdir()  # A kernel has chosen its own before the first cell.
    main = sys.modules["__main__"]
    if main.__spec__ is None:  # With this name, a worker started without mpnb does not run it.
        main.__spec__ = ModuleSpec("__main__", None)


def follow_working_folder() -> None:
    """A kernel imports from its working folder, and so after `%cd` no longer from the notebook's.
    A script that is run from elsewhere looks beside itself first, until it changes folder."""
    with contextlib.suppress(OSError):
        here = os.path.realpath(os.curdir)
        is_like_a_kernels = here != _start_folder[0] or here == os.path.realpath(sys.path[0])
        if is_like_a_kernels and sys.path[1:2] == [""]:
            sys.path[:2] = "", sys.path[0]


def display(value: object) -> None:
    """Show the value that a cell ends with, whatever the notebook means by `display`."""
    import IPython.display

    IPython.display.display(value)


def _running(magic: str) -> Running:
    if not tracker.is_on:
        raise RuntimeError(f"{magic} needs mpnb: call mpnb.enable() before it.")
    return tracker.running[-1]


def spawn_safe(arguments: str = "") -> None:
    """`%%spawn_safe ARGUMENTS`, for the cell that this stands at the top of."""
    from mpnb.ipython import spawn_safe

    spawn_safe.begin(arguments, _running("%%spawn_safe"))


def single_process() -> None:
    """`%%single_process`, for the rest of this cell."""
    running, block = _running("%%single_process"), fallback.single_process()
    running.at_end.append(lambda _: block.__exit__())


def command(line: str = "") -> None:
    """`%mpnb LINE`"""
    from mpnb.ipython.magics import Magics

    _running("%mpnb")
    Magics(tracker.shell, tracker).mpnb(line)


def unload() -> None:
    """`%unload_ext mpnb`"""
    from mpnb.ipython import spawn_safe

    spawn_safe.remove_all()
    activation.undo.close()


@contextlib.contextmanager
def may_fail() -> Iterator[None]:
    """For a cell tagged `raises-exception`."""
    try:
        yield
    except Exception as error:
        frames = error.__traceback__
        traceback.print_exception(type(error), error, frames and frames.tb_next)


@functools.cache
def _loop(_pid: int) -> asyncio.AbstractEventLoop:
    import asyncio

    return asyncio.new_event_loop()


def run_async(cell: Awaitable[Any]) -> None:
    """Cells that `await` share one event loop, so a task or a connection outlives its cell."""
    _loop(os.getpid()).run_until_complete(cell)
