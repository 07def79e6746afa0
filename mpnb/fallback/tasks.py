"""A pool's or an executor's tasks, run in the kernel.

Whoever waits for a result runs them, so Interrupt and `breakpoint()` reach the task. If no one
waits, a background thread does.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mpnb.fallback import switch
from mpnb.namespace import identity, serials
from mpnb.namespace.scripts import variables
from mpnb.pools.jobs import Job, Task
from mpnb.pools.scheduler import Crew, crews
from mpnb.pools.submitter import diversion
from mpnb.serialize import inspection
from mpnb.workers import crash, waiting
from mpnb.workers.worker import end_all

_GRACE = 0.1  # For the submitter to come and wait.


def _look_into(job: Job, function: Any) -> None:
    """Find out whether the job's code reads variables, and whether any of them is shared."""
    waiting_names: list[str | None] = [None]
    seen = set()
    while waiting_names:
        name = waiting_names.pop()
        if name in seen or (name is not None and not serials.is_user_name(name)):
            continue
        seen.add(name)
        value = function if name is None else variables.get(name)
        reads, shares = inspection.survey(value)
        job.concurrent |= shares
        job.reads_variables |= bool(name) and not (
            identity.is_definition(value) or isinstance(value, ModuleType)
        )
        waiting_names += reads.names


@contextlib.contextmanager
def _keeping_interrupt() -> Iterator[None]:
    """Initializers often ignore SIGINT, which in the kernel would disable Interrupt."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


class _Runner:
    def __init__(self, crew: Crew) -> None:
        self._crew = weakref.ref(crew)
        self._initialized = False
        self._initializing = threading.RLock()
        self._in_turn: list[int] = []  # The thread that is running a task which must run alone.
        self._in_background = False
        self._shares = inspection.survey(crew.setup).shares

    def _needs_a_thread(self, task: Task) -> bool:
        return self._shares or task.job.concurrent or bool(task.message and task.message.shares)

    def run_next(self) -> bool:
        """Run a task here, or start one in a thread. Returns whether there was one."""
        __tracebackhide__ = True
        if (crew := self._crew()) is None or not crew.in_kernel:
            return False
        with crew.changed:
            nested = threading.get_ident() in self._in_turn
            full = len(crew.jobs_in_kernel) >= crew.group.size and not nested
            if full or (self._in_turn and not nested) or not (task := crew.take(crew.in_kernel)):
                return False
            crew.jobs_in_kernel.append(task.job)
            if self._needs_a_thread(task):  # It may wait for the notebook, or for another task.
                threading.Thread(
                    target=self._run, args=(crew, task), name="mpnb task", daemon=True
                ).start()
                return True
            self._in_turn.append(threading.get_ident())
        try:
            self._run(crew, task)
        finally:
            self._in_turn.pop()
        return True

    def _initialize(self, crew: Crew) -> None:
        with self._initializing:
            if not self._initialized and crew.setup[0] is not None:
                with _keeping_interrupt():
                    crew.setup[0](*crew.setup[1])
            self._initialized = True

    def _run(self, crew: Crew, task: Task) -> None:
        __tracebackhide__ = True
        try:
            self._initialize(crew)
            outcome = True, task.run_here()
        except KeyboardInterrupt:
            crew.abandon([task.job], RuntimeError("This task was interrupted."))
            raise
        except BaseException as error:
            crash.last_failure[:] = [crash.Failure(task.job.name, task.run_here, crashed=False)]
            fatal = not isinstance(error, Exception) and crew.group.kind == "pool"
            failure = RuntimeError(f"The task ended with {error!r}.") if fatal else error
            crew.deliver(task.job.finish, task.index, False, failure)
        else:
            crew.deliver(task.job.finish, task.index, *outcome)
        finally:
            with crew.changed:
                crew.jobs_in_kernel.remove(task.job)
                crew.changed.notify_all()

    def wake(self, crew: Crew) -> None:
        with crew.changed:
            if not self._in_background:
                self._in_background = True
                threading.Thread(
                    target=self._background, args=(crew,), name="mpnb task", daemon=True
                ).start()

    def _background(self, crew: Crew) -> None:
        time.sleep(_GRACE)
        while True:
            with crew.changed:
                if not crew.in_kernel:
                    self._in_background = False
                    return
            if waiting.attendants or not self.run_next():
                time.sleep(_GRACE)


_runners: weakref.WeakKeyDictionary[Crew, _Runner] = weakref.WeakKeyDictionary()


def _runner(crew: Crew) -> _Runner:
    with crew.changed:
        if crew not in _runners:
            _runners[crew] = _Runner(crew)
        return _runners[crew]


def _help() -> bool:
    __tracebackhide__ = True
    return any(_runner(crew).run_next() for crew in list(crews) if crew.in_kernel)


def _after_submit(crew: Crew, job: Job) -> None:
    """A task must see variables as they are at its submit, and here it has no copy of them."""
    __tracebackhide__ = True
    if job.reads_variables or job.concurrent:
        waiting.attendants.append(None)
        try:
            while not job.is_lazy and _runner(crew).run_next():
                pass
        finally:
            waiting.attendants.pop()


def _obstacle(tasks: list[Task]) -> str | None:
    frames = {task.frame for task in tasks if task.frame}
    if any(frame.shares for frame in frames) or any(t.message and t.message.shares for t in tasks):
        return switch.SHARES
    if rebound := [name for frame in frames for name in frame.rebound()]:
        return f"its tasks need `{rebound[0]}` as it was when they were submitted"
    return None


def _hand_over(crew: Crew) -> None:
    with crew.changed:
        jobs = [job for job in crew.jobs() if not job.in_kernel]
        if not jobs:
            return
        forked_shares = crew.group.forked and _runner(crew)._shares
        if obstacle := switch.SHARES if forked_shares else _obstacle(crew.unfinished()):
            switch.leave_running(crew.group.title, obstacle)
            return
        crew.handing_over = True
    try:
        # A lane first delivers the results that had arrived, and then gives back the rest.
        end_all(crew.workers, "hand-over", patience=0)
        with crew.changed:
            crew.changed.wait_for(lambda: not any(lane.batch for lane in crew.lanes), 10)
            for job in crew.jobs():
                job.in_kernel = True
            crew.in_kernel.extend(crew.waiting)
            crew.waiting.clear()
    finally:
        with crew.changed:
            crew.handing_over = False
            crew.changed.notify_all()
    _runner(crew).wake(crew)


def take_over() -> None:
    diversion.is_on, diversion.before_submit = switch.is_on, _look_into
    diversion.wake, diversion.after_submit = lambda crew: _runner(crew).wake(crew), _after_submit
    waiting.helpers[:] = [_help]
    for crew in list(crews):
        with crew.intake.lock:  # A submit that began before the switch must get its tasks in first.
            pass
        _hand_over(crew)
