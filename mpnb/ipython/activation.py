"""Turns mpnb on, with the steps that are the same for a shell and for a script."""

from __future__ import annotations

import contextlib

from mpnb import patches
from mpnb.base.options import Options, options
from mpnb.base.patching import patcher
from mpnb.fallback import single_process
from mpnb.ipython import early_pools, shown_dashboards
from mpnb.ipython.tracking import Tracker
from mpnb.monitor import progress_line
from mpnb.monitor.watch import watch
from mpnb.output.in_kernel.pump import pump
from mpnb.output.prompts import console
from mpnb.start.in_kernel import popen
from mpnb.start.in_kernel.warm import warm
from mpnb.state.modules import import_hook
from mpnb.system.janitor import janitor
from mpnb.waits import waiting
from mpnb.workers import crash
from mpnb.workers.in_kernel.worker import on_start

# The steps that turn mpnb off. Closing the stack runs them, last first, and leaves it empty.
undo = contextlib.ExitStack()


def _reset_options() -> None:
    vars(options).update(vars(Options()))


def activate(tracker: Tracker) -> None:
    """Install the patches and start following cells. Add the reverse of each step to `undo`."""
    undo.callback(_reset_options)
    undo.callback(janitor.dismiss_if_idle)
    undo.callback(patcher.undo)
    patches.install()

    tracker.start()
    undo.callback(tracker.stop)

    import_hook.before_library[:] = [tracker.before_library_import]
    undo.callback(import_hook.before_library.clear)
    on_start[:] = [watch.on_start]
    waiting.on_wait[:], waiting.on_interrupt[:] = [progress_line.note_wait], [console.interrupt]
    undo.callback(waiting.on_wait.clear)
    undo.callback(waiting.on_interrupt.clear)
    popen.keep_warm.append(True)
    undo.callback(shown_dashboards.forget)
    undo.callback(crash.last_failure.clear)
    undo.callback(on_start.clear)
    undo.callback(warm.release)
    undo.callback(popen.keep_warm.clear)
    undo.callback(pump.before_cell_ends)
    undo.callback(single_process, False)
    early_pools.warn()
