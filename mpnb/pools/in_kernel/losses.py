"""Handles a worker that is lost in an item: it timed out, was ended by the user, or died.

A running item can only be stopped for certain by killing its worker. So `kill_at_item` notes which
item is to fail, and the dispatcher passes that to `fail_lost_item` once the worker has gone. An
item is identified by the text `"<task number>.<position in the task>"`.
"""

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

# The values of `Worker.ended_by` for a worker that was killed to fail one item.
FOR_ONE_ITEM = "task timeout", "item"


class ItemFailure(NamedTuple):
    """The item that is to fail once its worker has gone."""

    task: int
    position: int
    running: Running
    error: Exception


def is_loss(error: object) -> bool:
    """Whether this error is for one item that was lost with its worker, so others may go on."""
    return type(error) is TaskTimeout or type(error) is WorkerCrash


def overdue_item(worker: Worker, channel: Channel, timeout: float) -> str | None:
    """Wait for a reply and return None, or return the item that has run for `timeout` seconds.

    Time is measured on this process's monotonic clock, which no change of the time of day can move.
    Time at a debugger's prompt starts the count again.
    """
    slot, seen, since = worker.slot, None, 0.0
    while not channel.is_readable(min(max(timeout / 20, 0.01), 0.25)):
        mark = slot.taken, slot.item
        if mark != seen or slot.paused or slot.item == NO_ITEM:
            seen, since = mark, time.monotonic()
        elif time.monotonic() - since >= timeout:
            return "{}.{}".format(*mark)
    return None


def kill_at_item(
    worker: Worker, item: str, timeout: float | None, note: Callable[[ItemFailure], object]
) -> bool:
    """Kill the worker if it is still at that item, and return whether it was.

    `note` is given the failure just before the kill. With no `timeout`, the user asked for this.
    """
    running = worker.running()
    if not (running and running.item == item) or worker.ended_by:
        return False
    what, stack = running.input or worker.task, worker.stack()
    where = f"\nIts stack, most recent call last:\n{stack}" if stack else ""
    error: Exception = WorkerCrash(f"{what} was ended by the user.{where}")
    if timeout is not None:
        text = f"{what} ran for more than {timeout:g} s, which is Mpnb.task_timeout."
        error = TaskTimeout(text + where)
    # Reading the stack takes time, in which the worker may have moved on.
    if not (still := worker.running()) or still.item != item:
        return False
    number, position = map(int, item.split("."))
    note(ItemFailure(number, position, running, error))
    worker.end("item" if timeout is None else "task timeout", kill=True)
    return True


def _record(worker: Worker, task: Task, running: Running | None, error: Exception | None) -> None:
    """Show the lost item as failed on the dashboard, and have `error` printed if no one asks."""
    job = task.job
    if running and running.item:
        job.progress.strip(worker).add(running.since, time.time(), running.input, failed=True)
    if error and not job.has_error_callback:
        unheard.expect_to_be_raised(error, job.origin)


def fail_lost_item(queue: TaskQueue, worker: Worker, task: Task, failure: ItemFailure) -> bool:
    """Fail the item whose worker has gone. Return whether its task is finished."""
    number, position, running, error = failure
    # In the moment before the worker died, that item may have finished after all.
    if task.job.is_over or task.number != number or task.start > position:
        return False
    _record(worker, task, running, error)
    crashed = not worker.ended_by
    return settling.item_lost(queue, task, error, position, running.input, crashed=crashed)


def after_death(
    queue: TaskQueue, worker: Worker, task: Task | None, running: Running | None
) -> bool:
    """Fail the work of a worker that died or was stopped. Return whether `task` is finished.

    `task` is the first that the worker had not finished. If the worker had not begun it, it gets
    one more try. An executor breaks, unless the worker was stopped, or crashed while
    `replace_crashed_workers` is set.
    """
    goes_on = options.replace_crashed_workers and not worker.ended_by
    on_break = None if goes_on or worker.ended_by == "stop" else queue.on_break
    error = WorkerCrash(
        worker.report or f"{worker.name} ({worker.process}) was ended before its task was."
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
        if goes_on and job.partial_results and running and position is not None:
            task.attempts = 0
            return fail_lost_item(
                queue, worker, task, ItemFailure(task.number, position, running, error)
            )
        _record(worker, task, running, None if on_break or worker.ended_by else error)
        settling.chunk_lost(task, error, position, text)
        queue.lost_a_task, is_over = not worker.ended_by, True
        if not on_break:
            queue.deliver(job.crashed, task.index, error)
    if on_break and (worker.report or task):
        on_break(error)
    return is_over
