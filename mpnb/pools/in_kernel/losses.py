"""A worker that is lost in the middle of an item: it timed out, was ended for it, or died."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from mpnb.base.errors import TaskTimeout, WorkerCrash
from mpnb.base.options import options
from mpnb.channel.slot import NO_ITEM
from mpnb.pools.in_kernel import settling, unheard
from mpnb.pools.in_kernel.jobs import Task
from mpnb.pools.in_kernel.task_queue import TaskQueue
from mpnb.system import Channel
from mpnb.workers.in_kernel.worker import Running, Worker

FOR_ONE_ITEM = "task timeout", "item"  # Reasons for which a worker is ended.


class Verdict(NamedTuple):
    """The item that is to fail once its worker has gone."""

    task: int
    position: int
    running: Running
    error: Exception


def overdue_item(worker: Worker, channel: Channel, timeout: float) -> str | None:
    """Waits for a reply, or for one item to have taken that long.

    It goes by this process's own clock, which no change of the time of day can move.
    """
    slot, seen, since = worker.slot, None, 0.0
    while not channel.is_readable(min(max(timeout / 20, 0.01), 0.25)):
        if (mark := (slot.taken, slot.item)) != seen or slot.paused or slot.item == NO_ITEM:
            seen, since = mark, time.monotonic()
        elif time.monotonic() - since >= timeout:
            return "{}.{}".format(*mark)
    return None


def kill_at_item(
    worker: Worker, item: str, timeout: float | None, note: Callable[[Verdict], object]
) -> bool:
    """End the worker, if it is still at that item. With no `timeout`, the user asked for it."""
    running = worker.running()
    if not (running and running.item == item) or worker.ended_by:
        return False
    what, stack = running.input or worker.task, worker.stack()
    where = f"\nIts stack, most recent call last:\n{stack}" if stack else ""
    error: Exception = WorkerCrash(f"{what} was ended by the user.{where}")
    if timeout is not None:
        text = f"{what} ran for more than {timeout:g} s, which is Mpnb.task_timeout."
        error = TaskTimeout(text + where)
    if not (still := worker.running()) or still.item != item:
        return False
    number, position = map(int, item.split("."))
    note(Verdict(number, position, running, error))
    worker.end("item" if timeout is None else "task timeout", kill=True)
    return True


def _record(worker: Worker, task: Task, running: Running | None, error: Exception | None) -> None:
    """`error` is one that no one may come to ask for."""
    job = task.job
    if running and running.item:
        job.progress.strip(worker).add(running.since, time.time(), running.input, failed=True)
    if error and not job.has_error_callback:
        unheard.expect_to_be_raised(error, job.origin)


def carry_out(queue: TaskQueue, worker: Worker, task: Task, verdict: Verdict) -> bool:
    """Returns whether that is the end of the task."""
    number, position, running, error = verdict
    # In the moment before the worker died, that item may have finished after all.
    if task.job.is_over or task.number != number or task.start > position:
        return False
    _record(worker, task, running, error)
    crashed = not worker.ended_by
    return settling.ended(queue, task, error, position, running.input, crashed=crashed)


def after_death(
    queue: TaskQueue, worker: Worker, task: Task | None, running: Running | None
) -> bool:
    """`task` is the first that it had not finished. Returns whether that is the end of it."""
    goes_on = options.replace_crashed_workers and not worker.ended_by
    on_break = None if goes_on else queue.on_break
    error = WorkerCrash(
        worker.report or f"{worker.name} (pid {worker.pid}) was ended before its task was."
    )
    is_over = False
    if task:
        task.attempts += 1
    if task and not task.job.is_over and (worker.slot.taken >= task.number or task.attempts > 1):
        job, text = task.job, running.input if running else None
        if not worker.report and not worker.ended_by:
            left = f"{worker.name} left {text or job.name} with exit code {worker.exit_code}."
            error = WorkerCrash(left)
        position = worker.slot.item if running and running.item else None
        if goes_on and job.finished and running and position is not None:
            task.attempts = 0
            return carry_out(queue, worker, task, Verdict(task.number, position, running, error))
        _record(worker, task, running, None if on_break or worker.ended_by else error)
        settling.crashed(task, error, position, text)
        queue.lost_a_task, is_over = not worker.ended_by, True
        if not on_break:
            queue.deliver(job.crashed, task.index, error)
    if on_break and (worker.report or task):
        on_break(error)
    return is_over
