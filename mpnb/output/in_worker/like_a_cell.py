"""Gives a worker's code what a cell's has: `display`, `get_ipython` and `breakpoint`."""

from __future__ import annotations

import builtins
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from mpnb.base.errors import message
from mpnb.base.host import FrontEnd, host, place
from mpnb.base.patching import patcher
from mpnb.channel import messaging
from mpnb.channel.slot import Slot
from mpnb.output import prompts
from mpnb.output.in_worker import forked_kernel

if TYPE_CHECKING:
    from types import FrameType


def enter(
    front_end: FrontEnd, parent: messaging.ParentConnection, slot: Slot, *, forked: bool
) -> None:
    """Set this process up as a worker starts. A reused process does so for each worker."""
    host.front_end = front_end
    messaging.set_parent(parent)
    prompts.slots[:] = [slot]
    if prompts.is_default_hook(sys.breakpointhook):
        sys.breakpointhook = sys.__breakpointhook__  # Which calls `pdb.set_trace`.
    for name in "pdb", "ipdb", "IPython.core.debugger":
        patcher.when_imported(name, "the debugger in a worker", _replace_set_trace)
    if front_end == "script":
        return
    if not forked:
        vars(builtins)["display"] = display
        # Not a built-in: libraries look for one, and would then import IPython for nothing.
        host.main_namespace["get_ipython"] = host.hidden["get_ipython"] = get_ipython
    elif inherited := getattr(host.hidden.get("get_ipython"), "__self__", None):
        from mpnb.output.in_worker import shell

        shell.adopt(inherited)
        if kernel := getattr(inherited, "kernel", None):
            forked_kernel.disconnect(kernel)


def get_ipython() -> object:
    from mpnb.output.in_worker import shell

    return shell.get()


def display(*objects: object, **options: object) -> object:
    import IPython.display

    return IPython.display.display(*objects, **options)


def _set_trace(
    frame: FrameType | None = None, *_: object, header: str | None = None, **__: object
) -> None:
    frame = frame or sys._getframe(1)
    if host.on_cluster:  # It would hold a shared machine for as long as no one answered.
        where = place(frame.f_code.co_filename, frame.f_lineno)
        headline = f"The breakpoint at {where} cannot open the debugger on a cluster."
        fix = "run this item in the kernel with %mpnb debug, or the cell with %mpnb single on"
        raise RuntimeError(message(headline, to_fix_it=fix))
    from mpnb.output import debugger

    return debugger.set_trace(frame, header)


def _replace_set_trace(module: ModuleType) -> None:
    patcher.set(module, "set_trace", _set_trace)


class LeftFigures:
    """Closes the figures that one cell's tasks left open, as the notebook does when a cell ends.

    Otherwise a later cell's task would draw on them. Those of the initializer stay.
    """

    def __init__(self) -> None:
        self._cell, self._kept = 0, self._open()

    @staticmethod
    def _open() -> list[object]:
        helpers = sys.modules.get("matplotlib._pylab_helpers")
        return list(helpers.Gcf.get_all_fig_managers()) if helpers else []

    def close_unless_from(self, cell: int) -> None:
        """Call before running tasks of this cell."""
        if cell != self._cell and host.front_end == "notebook":
            self._cell = cell
            for manager in self._open():
                if manager not in self._kept:
                    sys.modules["matplotlib._pylab_helpers"].Gcf.destroy(manager)
