"""Loads and unloads the extension, for `%load_ext`, `%reload_ext` and `%unload_ext`."""

from __future__ import annotations

import sys
import traceback
from typing import TYPE_CHECKING

from mpnb.base import deferred
from mpnb.ipython.activation import activate, undo
from mpnb.ipython.config import Mpnb
from mpnb.ipython.magics import Magics
from mpnb.ipython.tracking import Tracker, background_cells
from mpnb.ui import control

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from mpnb.ui.widget import Dashboard


def dashboard() -> Dashboard:
    """A widget that shows this kernel's workers, live."""
    from mpnb.ui.widget import Dashboard

    return Dashboard()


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
    deferred.when_loaded("%mpnb", lambda: magics.connect_commands(undo))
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
    if deferred.is_loaded() and not is_reloading:
        from mpnb.ipython import spawn_safe

        spawn_safe.remove_all()
        for cells in background_cells:
            cells.tell_of_unloading()
    undo.close()
