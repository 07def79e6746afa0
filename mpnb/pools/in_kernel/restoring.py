"""Takes the items that a checkpoint has saved out of a job's tasks, before they are pickled.

A task then holds only the items that must run, and `task.chunk` knows where their results belong.
A task with none left is never sent. `mpnb.checkpoints` does the comparing and the saving.
"""

from __future__ import annotations

import functools
import math
import time
import weakref
from typing import TYPE_CHECKING

from mpnb.namespace.serials import MISSING
from mpnb.pools.in_kernel.jobs import Job
from mpnb.pools.in_kernel.task_queue import TaskQueue
from mpnb.state.payloads import ONCE, TaskCall

if TYPE_CHECKING:
    from mpnb.checkpoints.active import OpenBlock
    from mpnb.checkpoints.dependencies import Dependencies
    from mpnb.checkpoints.resuming import ResumedJob
    from mpnb.checkpoints.saved import Chunk


def _fail_jobs(queue: weakref.ref[TaskQueue], checkpoint: OpenBlock, error: Exception) -> bool:
    """Fail the checkpoint's jobs, whose results can no longer be saved."""
    if (living := queue()) is None:
        return False
    jobs = [job for job in living.jobs() if job.checkpoint is checkpoint]
    living.abandon(jobs, error)
    return bool(jobs)


def _outdated(queue: weakref.ref[TaskQueue], dependencies: Dependencies) -> list[str]:
    """Name the globals and the modules of which the workers have older versions."""
    if (living := queue()) is None:
        return []
    group = living.group
    began = (
        time.time() - (time.monotonic() - group.made_at) if living.results_delivered else math.inf
    )
    return [
        *group.changed_in_place(dependencies.names),
        *group.rebound_since_start(dependencies.initializers_names),
        *(module for module, edited_at in dependencies.edited_at.items() if edited_at > began),
    ]


def _record_of(queue: TaskQueue, job: Job) -> ResumedJob:
    checkpoint, reference = job.checkpoint, weakref.ref(queue)
    assert checkpoint
    checkpoint.on_failure[reference] = functools.partial(_fail_jobs, reference, checkpoint)
    outdated = functools.partial(_outdated, reference)
    return checkpoint.job(job.progress, queue.users_initializer, outdated)


def look_up(
    queue: TaskQueue, job: Job, function: object, calls: list[tuple[int, TaskCall]]
) -> None:
    """Find the saved items of these tasks, for `leave_out_saved`.

    This raises if the code has changed. For a lazy job there are no tasks yet, only its function.
    """
    __tracebackhide__ = True
    assert job.checkpoint
    with job.checkpoint.lock:
        record = job.record = job.record or _record_of(queue, job)
        if function is not None and not calls:
            record.check(function)
        chunks = record.look_up([job.users_call(c) for _, c in calls], is_submit=not job.is_lazy)
        job.chunks = dict(zip((index for index, _ in calls), chunks, strict=True))
        if job.partial_results:
            job.checkpoint.keep_last_results = job.partial_results.mark_incomplete


def leave_out_saved(job: Job, index: int, call: TaskCall) -> tuple[Chunk, TaskCall | None]:
    """Count a task's saved items as done, and return the call for the others, if there are any."""
    assert job.checkpoint
    chunk = job.chunks.pop(index)
    if not chunk.restored:
        return chunk, call
    job.has_restored = True
    job.checkpoint.restored += chunk.restored
    job.progress.restored += chunk.restored
    if results := job.partial_results:
        first = job.first + index * job.chunk_size
        if not chunk.to_run:
            results.add(first, chunk.results)
        for position, result in enumerate(chunk.results if chunk.to_run else ()):
            if result is not MISSING:
                results.add(first + position, [result])
    job.count(chunk.restored)
    if chunk.to_run:
        return chunk, call._replace(arguments=[call.arguments[at] for at in chunk.to_run])
    job.restored_tasks.append((index, chunk.results[0] if call.way == ONCE else chunk.results))
    return chunk, None


def deliver(queue: TaskQueue, job: Job) -> None:
    """Deliver the tasks that were restored whole. Call with no lock held."""
    while job.restored_tasks:
        try:
            index, value = job.restored_tasks.popleft()
        except IndexError:  # The feeder thread has taken it.
            return
        if not job.is_over and job.claim():
            queue.deliver(job.finish, index, True, value)
