"""Turns mpnb on, with the steps that are the same for a shell and for a script."""

from __future__ import annotations

import contextlib

from mpnb import patches
from mpnb.base import deferred
from mpnb.base.options import Options, options
from mpnb.base.patching import patcher
from mpnb.ipython import early_pools
from mpnb.ipython.tracking import Tracker
from mpnb.state.modules import import_hook

# The steps that turn mpnb off. Closing the stack runs them, last first, and leaves it empty.
undo = contextlib.ExitStack()


def _reset_options() -> None:
    vars(options).update(vars(Options()))


def _dismiss_janitor() -> None:
    if deferred.is_loaded():
        from mpnb.system.janitor import janitor

        janitor.dismiss_if_idle()


def _connect(tracker: Tracker) -> None:
    from mpnb.ipython.runtime import Runtime

    tracker.runtime = Runtime(undo)


def activate(tracker: Tracker) -> None:
    """Install the patches and start following cells. Add the reverse of each step to `undo`."""
    undo.callback(_reset_options)
    undo.callback(_dismiss_janitor)
    undo.callback(patcher.undo)
    undo.callback(deferred.forget)
    patches.install()

    tracker.start()
    undo.callback(tracker.stop)

    import_hook.before_library[:] = [tracker.before_library_import]
    undo.callback(import_hook.before_library.clear)
    deferred.when_loaded("the running of workers", lambda: _connect(tracker))
    early_pools.warn()
