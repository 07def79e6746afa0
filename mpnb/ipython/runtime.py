"""Connects the parts that run workers to the notebook's cells. It is imported on first use."""

from __future__ import annotations

import contextlib

from mpnb.base import journal
from mpnb.base.host import host
from mpnb.fallback import single_process
from mpnb.ipython import shown_dashboards
from mpnb.monitor import progress_line
from mpnb.monitor.watch import watch
from mpnb.output.in_kernel.pump import pump
from mpnb.output.prompts import console
from mpnb.pools import partial
from mpnb.pools.in_kernel import placement, progress, unheard
from mpnb.pools.in_kernel.scheduler import schedulers
from mpnb.serialize import blocks
from mpnb.start.in_kernel import popen
from mpnb.start.in_kernel.warm import warm
from mpnb.state import sender
from mpnb.waits import waiting
from mpnb.workers import crash
from mpnb.workers.in_kernel.worker import on_start


class Runtime:
    """What the tracker does for workers as cells come and go, once a notebook may have any."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        """Have workers watched and started ahead. Add the reverse of each step to `undo`."""
        on_start[:] = [watch.on_start]
        waiting.on_wait[:], waiting.on_interrupt[:] = [progress_line.note_wait], [console.interrupt]
        popen.keep_warm[:] = [True]
        undo.callback(partial.last.clear)
        undo.callback(waiting.on_wait.clear)
        undo.callback(waiting.on_interrupt.clear)
        undo.callback(shown_dashboards.forget)
        undo.callback(crash.last_failure.clear)
        undo.callback(on_start.clear)
        undo.callback(warm.release)
        undo.callback(popen.keep_warm.clear)
        undo.callback(pump.before_cell_ends)
        undo.callback(single_process, False)

    @property
    def is_warm(self) -> bool:
        return warm.is_on

    def warm_up(self, importing: str | None) -> None:
        warm.prepare(importing=importing)

    def flush_output(self) -> None:
        pump.before_cell_ends()

    def finish_cell(self, error: BaseException | None) -> None:
        """Bring a cell's output up to date, just before that cell ends."""
        if isinstance(error, KeyboardInterrupt):
            _interrupt_jobs(error)
        unheard.tell_all()
        progress.close_epochs()
        progress_line.finish(host.origin)
        shown_dashboards.save_state()
        pump.before_cell_ends()

    def release_values(self) -> None:
        """Let go of what was packed for workers, if the notebook has deleted or rebound it."""
        sender.after_cell()
        warm.release_data()

    def release_blocks(self) -> None:
        """Free the copies of large data, unless they are kept for ready processes or a cluster."""
        if not (warm.is_on or placement.blocks):
            blocks.forget_written()


def _interrupt_jobs(error: KeyboardInterrupt) -> None:
    """Interrupt the current cell's jobs, and mention partial results if a map has left some."""
    host.origin.was_interrupted = True
    left_results = [
        scheduler.interrupt(lambda job: job.origin is host.origin) for scheduler in list(schedulers)
    ]
    if any(left_results) and partial.NOTE not in getattr(error, "__notes__", ()):
        journal.say(partial.NOTE)
