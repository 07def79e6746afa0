"""Holds the tasks of one pool or executor that have not finished, wherever they are."""

from __future__ import annotations

import collections
import copy
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from mpnb.base import journal
from mpnb.pools.in_kernel.jobs import Job, Task
from mpnb.pools.protocol import Initializer
from mpnb.state.payloads import TaskCall
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker

OPEN, CLOSED, TERMINATED = "open", "closed", "terminated"

FeedItems = Iterator[Task | tuple[int, TaskCall]]  # Tasks, or calls that are yet to be pickled.


class Feed(NamedTuple):
    """A job whose tasks are pickled as their turn comes."""

    job: Job
    items: FeedItems


class FallbackHooks:
    """The calls into single-process mode, which `mpnb.fallback` fills in when it is first on.

    That package is above this one, so it cannot be imported from here.
    """

    is_on: Callable[[], bool] = staticmethod(lambda: False)
    before_submit: Callable[[Job, Any], object] = staticmethod(lambda job, function: None)
    wake: Callable[[TaskQueue], object] = staticmethod(lambda queue: None)
    after_submit: Callable[[TaskQueue, Job], object] = staticmethod(lambda queue, job: None)


fallback_hooks = FallbackHooks()


class TaskQueue:
    """The state that a pool's submitter and dispatchers share, guarded by `changed`.

    A task comes from `feeds` or straight from a submit, waits in `waiting`, and then is in one of
    `batches`. In single-process mode it waits in `in_kernel` instead.
    """

    def __init__(
        self, group: Group, initializer: Initializer, tasks_per_worker: int | None
    ) -> None:
        self.group, self.initializer, self.tasks_per_worker = group, initializer, tasks_per_worker
        self.users_initializer = initializer  # joblib's workers wrap it in one of their own.
        # Asked after each batch. A worker for which it holds is replaced.
        self.is_spent: Callable[[Worker], bool] | None = None
        self.changed = threading.Condition()
        self.state = OPEN
        self.feeds: collections.deque[Feed] = collections.deque()
        self.waiting: collections.deque[Task] = collections.deque()
        self.batches: list[collections.deque[Task]] = []  # What each worker has been given.
        self.in_kernel: collections.deque[Task] = collections.deque()
        self.jobs_in_kernel: list[Job] = []  # One entry for each task that is running there.
        self.weight = 0  # The bytes that have been pickled and not yet taken.
        self.handing_over = False  # True while its work moves from workers to the kernel.
        self.results_delivered = 0
        self.listeners = 0  # Threads that are waiting on `changed` for the queue to change.
        # An executor sets this, as it breaks where a pool would replace a worker and go on.
        self.on_break: Callable[[BaseException], object] | None = None
        # A copy of the error that ended the pool. A raised one's frames would keep the pool alive.
        self.failure: BaseException | None = None
        self.lost_a_task = False  # Whether a crash has taken a task with it.
        self.delivering = threading.RLock()  # Callbacks run one at a time, as stock's do.

    @property
    def is_terminated(self) -> bool:
        return self.state == TERMINATED

    @property
    def is_busy(self) -> bool:
        queued = self.waiting or self.feeds or self.in_kernel or self.jobs_in_kernel
        return bool(queued) or any(self.batches)

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self.in_kernel)

    def unfinished(self) -> list[Task]:
        """Return the tasks that workers hold, and those that wait for a worker."""
        with self.changed:
            return [*(task for batch in self.batches for task in batch.copy()), *self.waiting]

    def jobs(self) -> list[Job]:
        """Return each job that has work left, once."""
        with self.changed:
            tasks = [*self.unfinished(), *self.in_kernel]
            fed = (feed.job for feed in self.feeds)
            return list(dict.fromkeys([*self.jobs_in_kernel, *(t.job for t in tasks), *fed]))

    def check_open(self) -> None:
        """Raise if no job can be taken any more, for a reason that the stock class cannot know."""

    def put(self, tasks: list[Task]) -> None:
        if not tasks:
            return
        with self.changed:
            in_kernel = tasks[0].job.in_kernel
            (self.in_kernel if in_kernel else self.waiting).extend(tasks)
            if self.listeners:
                self.changed.notify_all()
        if in_kernel:
            fallback_hooks.wake(self)

    def take_first(self, queue: collections.deque[Task]) -> Task | None:
        """Pop the first task, and return it if it is still wanted. Call with `changed` held."""
        task = queue.popleft()
        self.weight = max(0, self.weight - task.weight) if queue or self.feeds else 0
        task.weight = 0
        is_claimed = task.number != 0  # It was given to a worker before, and came back.
        if not task.job.is_over and (is_claimed or task.job.claim()):
            return task
        task.job.give_up("stopped", None)
        return None

    def take(self, queue: collections.deque[Task]) -> Task | None:
        """Pop tasks until one is still wanted, and return it. Call with `changed` held."""
        while queue:
            if task := self.take_first(queue):
                return task
        return None

    def put_back(self, tasks: Iterable[Task]) -> None:
        """Queue tasks again, in the order in which they were submitted."""
        with self.changed:
            if tasks := list(tasks):
                self.waiting = collections.deque(sorted([*tasks, *self.waiting], key=_sequence_of))
                self.changed.notify_all()

    def deliver(self, action: Callable[..., object], *arguments: object) -> None:
        """Call a job's method that may run the user's callbacks, and print any error of theirs."""
        with self.delivering:
            try:
                action(*arguments)
            except Exception:  # In a stock pool, a callback's error hangs every later job.
                journal.say(f"a callback of {self.group.title} failed:\n{traceback.format_exc()}")

    def abandon(
        self,
        jobs: Iterable[Job],
        error: BaseException,
        why: Literal["failed", "stopped"] = "failed",
    ) -> None:
        """Fail these jobs with `error`, and drop their waiting tasks."""
        jobs = [job for job in jobs if not job.is_over]
        for job in jobs:
            job.is_over = True
            job.give_up(why, error)
        with self.changed:
            for queue in self.waiting, self.in_kernel:
                kept = [task for task in queue if not task.job.is_over]
                queue.clear()
                queue.extend(kept)
            self.weight = sum(task.weight for task in (*self.waiting, *self.in_kernel))
            self.changed.notify_all()
        for job in jobs:
            self.deliver(job.fail, error)

    def could_not_start(self, error: BaseException) -> None:
        """Break an executor, or fail a pool's waiting jobs, because a worker could not start."""
        if self.on_break:
            self.on_break(error)
        else:
            with self.changed:
                jobs = dict.fromkeys(task.job for task in self.waiting)
            self.abandon(jobs, error)

    def close(self) -> None:
        with self.changed:
            if self.state == OPEN:
                self.state = CLOSED
            self.changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Fail every job, because one of the pool's threads has died and none may ever finish."""
        if self.on_break:
            self.on_break(error)
        with self.changed:
            self.failure = self.failure or copy.copy(error)
            self.state, jobs = TERMINATED, self.jobs()
        self.abandon(jobs, error)


def _sequence_of(task: Task) -> int:
    return task.sequence
