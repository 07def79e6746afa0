"""Provides `mpnb.enable`, and tidies up when a script that has called it exits."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from multiprocessing import util

from mpnb import monitor
from mpnb.base import deferred, journal
from mpnb.base.host import host
from mpnb.base.options import options
from mpnb.checkpoints import active
from mpnb.ipython import activation, config
from mpnb.ipython.tracking import background_cells
from mpnb.output.in_kernel.pump import pump
from mpnb.script.tracking import tracker
from mpnb.start.in_kernel.warm import warm
from mpnb.system.janitor import janitor

_EXIT_WAIT_SECONDS = 5.0
# Whether `enable` has registered the exit handlers. They outlast an unload, so nothing clears this.
_exit_is_watched = False


def enable(**settings: object) -> None:
    """Turn mpnb on, in a script or a notebook, and apply these settings.

    It does what `%load_ext mpnb` and `%config Mpnb.NAME = VALUE` do. A later call changes only
    the settings that it names. In a worker it does nothing.
    """
    checked = config.checked(settings)
    # A module may call this as it is imported, even by a template or a spare that is not yet a
    # worker. Each of those interpreters began in `mpnb.entry`.
    if host.in_worker or "mpnb.entry" in sys.modules:
        return
    ipython = sys.modules.get("IPython")
    # Once mpnb is on in a script (`tracker.is_on`), any IPython shell made since is ignored.
    shell = ipython.get_ipython() if ipython and not tracker.is_on else None
    if shell is None:
        _enable_in_script(checked)
        return
    shell.extension_manager.load_extension("mpnb")
    [current] = (each for each in shell.configurables if isinstance(each, config.Mpnb))
    for name, value in checked.items():
        shell.config.Mpnb[name] = value  # As `%config` does, so that a reload keeps it.
        setattr(current, name, value)


def _enable_in_script(settings: dict[str, object]) -> None:
    global _exit_is_watched
    for name, value in settings.items():
        if value != getattr(options, name):
            config.publish(name, value)
    if not tracker.is_on:
        host.limits_output = False
        deferred.load()
        activation.activate(tracker)
    if not _exit_is_watched:
        _exit_is_watched = True
        watch_exit()


def watch_exit() -> None:
    """Register the exit handlers. They do nothing in a forked child, which inherits them."""
    # The first handler runs before executors wait for their work, and `atexit` only after that.
    threading._register_atexit(_stop_unwanted_work, os.getpid())  # type: ignore[attr-defined]
    atexit.register(_tidy_up, os.getpid())


def _was_ended_by_interrupt() -> bool:
    """Whether an uncaught `KeyboardInterrupt` is what ended the script.

    A prompt or an event loop that shows an error and goes on also leaves it in `sys.last_value`.
    """
    error = getattr(sys, "last_value", None)
    has_prompt = sys.flags.inspect or sys.argv[:1] in ([""], ["-"])  # `python -i`, or no script.
    if has_prompt or not isinstance(error, KeyboardInterrupt) or not error.__traceback__:
        return False
    return error.__traceback__.tb_frame.f_back is None  # It passed through the outermost frame.


def _stop_unwanted_work(pid: int) -> None:
    """Stop every worker after a Ctrl-C, and otherwise the background cells that are left."""
    if os.getpid() != pid:
        return
    if _was_ended_by_interrupt():
        monitor.stop()  # A terminal's Ctrl-C would have ended stock workers.
    for cell in [cell for cells in background_cells for cell in cells.running()]:
        journal.say(f"the run has ended before {cell.name}, which is stopped.")
        cell.stop()


def _tidy_up(pid: int) -> None:
    """End the pools and the spare processes, and print the workers' last output.

    The patches stay, for exit handlers that come later.
    """
    if os.getpid() == pid:
        util._exit_function()  # type: ignore[attr-defined]  # Ends pools, and joins processes.
        if active.blocks:  # A `%%checkpoint` cell did not reach its end.
            tracker.end_at_exit()
        pump.before_cell_ends()
        was_warm = warm.is_on
        warm.release()
        if was_warm:  # Its thread may be making a folder or a process that no one would remove.
            warm.settled.wait(_EXIT_WAIT_SECONDS)
        janitor.dismiss_if_idle()
        if _was_ended_by_interrupt():
            # After an uncaught interrupt, Python sets a flag that makes it exit by SIGINT. Any
            # `exec` or `eval` of a string clears that flag, as when another thread defines a
            # `namedtuple`. A string that raises `KeyboardInterrupt` sets it again.
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")
