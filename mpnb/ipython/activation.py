"""Turning mpnb on, as far as that is the same for a shell and for a script."""

from __future__ import annotations

import contextlib

from mpnb import patches
from mpnb.base.options import Options, options
from mpnb.base.patching import patcher
from mpnb.fallback import single_process
from mpnb.ipython import early_pools
from mpnb.ipython.tracking import Tracker
from mpnb.monitor.watch import watch
from mpnb.output.in_kernel.pump import pump
from mpnb.start.in_kernel import popen
from mpnb.start.in_kernel.warm import warm
from mpnb.state.modules import import_hook
from mpnb.system.janitor import janitor
from mpnb.workers import crash
from mpnb.workers.in_kernel.worker import on_start

undo = contextlib.ExitStack()  # Closing it turns mpnb off.


def activate(tracker: Tracker) -> None:
    undo.callback(lambda: vars(options).update(vars(Options())))
    undo.callback(janitor.dismiss_if_idle)
    undo.callback(patcher.undo)
    patches.install()

    tracker.start()
    undo.callback(tracker.stop)

    import_hook.before_library[:] = [tracker.import_beside]
    undo.callback(import_hook.before_library.clear)
    on_start[:] = [watch.on_start]
    popen.keep_warm.append(True)
    undo.callback(crash.last_failure.clear)
    for action in on_start.clear, warm.release, popen.keep_warm.clear, pump.before_cell_ends:
        undo.callback(action)
    undo.callback(single_process, False)
    early_pools.warn()
