"""Runs one background cell as a job, in a worker of its own, and says how it ended."""

from __future__ import annotations

import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from mpnb.background import protocol
from mpnb.background.compiling import CompiledCell, reached_from
from mpnb.background.in_kernel.binding import Binder, names_text
from mpnb.background.in_kernel.output import KeptOutput
from mpnb.background.in_kernel.scheduling import CellScheduler
from mpnb.background.in_worker.running import CellRun
from mpnb.background.protocol import Report
from mpnb.base import journal
from mpnb.base.errors import WorkerCrash, message
from mpnb.base.host import host
from mpnb.base.start_methods import start_method
from mpnb.monitor.text import duration
from mpnb.namespace import serials
from mpnb.namespace.bytecode import Reads
from mpnb.pools.in_kernel.jobs import Job
from mpnb.pools.in_kernel.progress import Progress
from mpnb.pools.in_kernel.scheduler import Scheduler
from mpnb.start.in_kernel import popen
from mpnb.state.payloads import ONCE, TaskCall
from mpnb.system import cuda
from mpnb.workers.in_kernel.worker import end_all

KIND = "background"
_NOT_FOR_A_FORK = {"_io", "sqlite3", "multiprocessing.pool", "concurrent.futures.process"}


def _start_method(reads: set[str]) -> str:
    """Return the notebook's start method, unless that is fork and the cell could not bear one.

    A forked worker could not use a GPU that is open, and would seem to write to a file or to use a
    pool. A spawned one opens its own GPU, and says what it cannot be given.
    """
    if (method := start_method()) != "fork":
        return method
    modules = (type(value).__module__ for value in reached_from(reads).values())
    return "spawn" if cuda.has_context() or not _NOT_FOR_A_FORK.isdisjoint(modules) else method


class BackgroundCell(Job):
    """One run of a background cell. `key` is the same each time that its cell is run."""

    names_inputs = False
    has_error_callback = True  # It shows every error itself.
    stays_in_worker = "a background cell would have to start again from the top"

    def __init__(self, key: str, cell: CompiledCell, asked_for: list[str]) -> None:
        number = host.origin.cell
        super().__init__(Progress("background cell" + f" {number}" * bool(number), 1), 1)
        imported_already = filter(serials.is_user_name, cell.imports)
        self.key, self.names = key, cell.assigns.union(asked_for).difference(imported_already)
        self.output = self.origin = KeptOutput(host.origin)
        self.timeout = self.checkpoint = None
        # It is None once the variables have been bound, or the cell has failed.
        self.binder: Binder | None = Binder({*asked_for, *(cell.assigns & cell.reads)})
        self._asked_for = asked_for
        self.ended = threading.Event()
        self.error: BaseException | None = None
        self._values: dict[str, Any] = {}
        self._deleted: list[str] = []
        self._scheduler: Callable[[], Scheduler | None] = lambda: None

    def start(self, run: CellRun, reads: set[str]) -> None:
        """Pickle the variables that the cell reads, and start its worker."""
        __tracebackhide__ = True
        scheduler = CellScheduler(self.name.capitalize(), _start_method(reads))
        group, self._scheduler = scheduler.group, weakref.ref(scheduler)
        group.origin, group.is_background_cell = self.output, True
        group.on_fetch = self._tell_of_late_reads
        self.progress.enlist(KIND, group.title)
        self.progress.close()
        try:
            with popen.starting_soon(group, 1):
                scheduler.start_workers(1)  # It starts up while the variables are pickled.
            with group.sender.lock:
                group.sender.reach(Reads(names=set(filter(serials.is_user_name, reads))))
            scheduler.submitter.submit(self, run, iter([(0, TaskCall(run, ONCE, ((), {})))]))
            scheduler.wait_until_started()
        except BaseException:
            self.give_up("stopped", None)
            scheduler.terminate()
            raise
        finally:
            scheduler.close()
            if not scheduler.dispatchers:
                scheduler._release()
        self.output.show_status(
            "Running in the background. %mpnb wait waits for it.", is_first=True
        )

    def remote_cause(self, text: str) -> BaseException:
        from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]

        cause: BaseException = RemoteTraceback(text)
        return cause

    def fail(self, error: BaseException) -> None:
        self.finish(0, False, error)

    def finish(self, index: int, succeeded: bool, value: Any) -> None:
        values = protocol.delivered.pop(self.progress.id, {})
        if self.ended.is_set():
            return
        took = duration(time.time() - self.progress.started)
        try:
            if succeeded:
                report = Report(*value)
                self._values, self._deleted = values, report.deleted
                self.output.show_status(f"Finished in the background, in {took}.")
                self._tell_of(report)
            else:
                self.error, self.binder = value, None
                verb = "Stopped" if self.progress.outcome == "stopped" else "Failed"
                self.output.show_status(f"{verb} after {took}, and returned nothing.")
                self.output.write("stderr", _traceback_of(value))
        finally:
            self.ended.set()

    def awaited(self, names: set[str]) -> set[str]:
        """Return those of these names whose values will come from this cell."""
        binder = self.binder
        return {name for name in names & self.names if binder and not binder.is_taken(name)}

    def stop(self) -> None:
        """End this cell alone."""
        if scheduler := self._scheduler():
            scheduler.abandon([self], WorkerCrash(f"{self.name} was stopped."), "stopped")
            end_all(scheduler.workers, "stop", patience=0.5)

    def _tell_of(self, report: Report) -> None:
        for name, reason in report.refused.items():
            old = " The notebook keeps its earlier value." * serials.is_user_name(name)
            journal.say(f"`{name}` did not come back. {reason}{old}", self.output)
        if names := report.changed_in_place:
            text = f"this cell changed {names_text(names)} in place, but only in its worker."
            fix = f"name what it should return: %%background {' '.join(self._asked_for + names)}"
            journal.say(message(text, to_fix_it=fix), self.output)
        if names := report.changed_definitions:
            text = f"this cell changed {names_text(names)}, but only in its worker."
            fix = "a change to a class or a function cannot come back: keep that data in a variable"
            journal.say(message(text, to_fix_it=fix), self.output)

    def _tell_of_late_reads(self, names: list[str]) -> None:
        binder = self.binder
        if late := [name for name in names if binder and binder.is_rebound(name)]:
            text = f"this cell asked for {names_text(late)} only now, and got the notebook's"
            journal.say(f"{text} present value. Name it in the cell's own code.", self.output)

    def bind(self) -> None:
        """Put the variables of a cell that has ended in the notebook, unless that is done."""
        binder, self.binder = self.binder, None
        values, self._values = self._values, {}
        for notice in binder.bind(values, self._deleted) if binder else ():
            journal.say(f"{self.name} has ended, and {notice}")


def _traceback_of(error: BaseException) -> str:
    """Return the worker's traceback, or the report of a worker that has gone."""
    if remote := getattr(error.__cause__, "tb", None):
        return str(remote).strip('"\n') + "\n"
    return "".join(traceback.format_exception_only(error))
