"""Loading and unloading."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from typing import TYPE_CHECKING

from mpnb import patches
from mpnb.base.host import host
from mpnb.base.options import Options, options
from mpnb.base.patching import patcher
from mpnb.fallback import single_process
from mpnb.ipython import spawn_safe
from mpnb.ipython.config import Mpnb
from mpnb.ipython.magics import Magics, show_dashboard
from mpnb.ipython.origins import CellOrigin
from mpnb.ipython.tracking import Tracker
from mpnb.monitor.watch import watch
from mpnb.system.janitor import janitor
from mpnb.ui import control
from mpnb.workers import crash, start
from mpnb.workers.output import pump
from mpnb.workers.warm import warm
from mpnb.workers.worker import Worker, on_start

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from mpnb.ui.widget import Dashboard

_undo = contextlib.ExitStack()


def dashboard() -> Dashboard:
    """A widget that shows this kernel's workers, live."""
    from mpnb.ui.widget import Dashboard

    return Dashboard()


def _auto_show(shell: InteractiveShell, worker: Worker) -> None:
    origin = host.origin
    if not (options.auto_show and isinstance(origin, CellOrigin)) or worker.kind == "helper":
        return
    if threading.current_thread() is threading.main_thread() and not origin.has_dashboard:
        origin.has_dashboard = True
        show_dashboard(shell)


def load_ipython_extension(shell: InteractiveShell) -> None:
    _undo.close()
    config = Mpnb.for_shell(shell)
    _undo.callback(lambda: vars(options).update(vars(Options())))
    shell.configurables.append(config)
    _undo.callback(shell.configurables.remove, config)

    _undo.callback(janitor.dismiss_if_idle)
    _undo.callback(patcher.undo)
    patches.install()

    tracker = Tracker(shell)
    tracker.start()
    _undo.callback(tracker.stop)
    magics = Magics(shell, tracker)
    magics.register()
    _undo.callback(magics.unregister)

    on_start[:] = watch.on_start, lambda worker: _auto_show(shell, worker)
    start.keep_warm.append(True)
    _undo.callback(crash.last_failure.clear)
    for undo in on_start.clear, warm.release, start.keep_warm.clear, pump.before_cell_ends:
        _undo.callback(undo)
    _undo.callback(single_process, False)
    if kernel := getattr(shell, "kernel", None):
        control.install(kernel)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """Pools and loaders that are alive go on working until they are closed."""
    # `%reload_ext` is often re-run at the top of a notebook, and must not cost it its modules.
    if not any(
        frame.f_code.co_name == "reload_extension"
        for frame, _ in traceback.walk_stack(sys._getframe())
    ):
        spawn_safe.remove_all()
    _undo.close()
