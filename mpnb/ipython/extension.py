"""Loads and unloads the extension, for `%load_ext`, `%reload_ext` and `%unload_ext`."""

from __future__ import annotations

import sys
import threading
import traceback
from typing import TYPE_CHECKING

from mpnb.base.host import host
from mpnb.base.options import options
from mpnb.ipython import spawn_safe
from mpnb.ipython.activation import activate, undo
from mpnb.ipython.config import Mpnb
from mpnb.ipython.magics import Magics, show_dashboard
from mpnb.ipython.origins import CellOrigin
from mpnb.ipython.tracking import Tracker, background_cells
from mpnb.ui import control
from mpnb.workers.in_kernel.worker import Worker, on_start

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from mpnb.ui.widget import Dashboard


def dashboard() -> Dashboard:
    """A widget that shows this kernel's workers, live."""
    from mpnb.ui.widget import Dashboard

    return Dashboard()


def _auto_show(shell: InteractiveShell, worker: Worker) -> None:
    """Show the dashboard as a cell starts its first worker, if `auto_show` is on."""
    origin = host.origin
    if not (options.auto_show and isinstance(origin, CellOrigin)) or worker.kind == "helper":
        return
    if threading.current_thread() is threading.main_thread() and not origin.has_dashboard:
        origin.has_dashboard = True
        show_dashboard(shell)


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Turn mpnb on in this shell, after undoing any earlier activation."""
    undo.close()
    config = Mpnb.for_shell(shell)
    shell.configurables.append(config)
    undo.callback(shell.configurables.remove, config)
    tracker = Tracker(shell)
    activate(tracker)
    magics = Magics(shell, tracker)
    magics.register()
    undo.callback(magics.unregister)
    on_start.append(lambda worker: _auto_show(shell, worker))
    if kernel := getattr(shell, "kernel", None):
        control.install(kernel)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """Turn mpnb off. Pools and loaders that are alive go on working until they are closed."""
    is_reloading = any(
        frame.f_code.co_name == "reload_extension"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    # `%reload_ext` is often run again at the top of a notebook, which must keep its
    # `%%spawn_safe` modules.
    if not is_reloading:
        spawn_safe.remove_all()
        for cells in background_cells:
            cells.tell_of_unloading()
    undo.close()
