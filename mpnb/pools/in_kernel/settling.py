"""Counts, keeps and delivers the items that finish or fail, whether in a worker or the kernel.

An exception ends its whole chunk, as without mpnb. An item of a `map` that is lost with its worker
fails alone: the task is queued again for the chunk's other items, whose results go to the partial
results, and only then does it fail.
"""

from __future__ import annotations

import contextlib
from typing import Any

from mpnb.pools import partial
from mpnb.pools.in_kernel.jobs import Task
from mpnb.pools.in_kernel.progress import Strip
from mpnb.pools.in_kernel.task_queue import TaskQueue
from mpnb.pools.items import FinishedItems
from mpnb.pools.partial import Piece
from mpnb.pools.protocol import NOTABLE
from mpnb.state.payloads import ONCE
from mpnb.workers import crash, inputs

_RERAISES = "_helper_reraises_exception("  # The task by which `imap` passes on its input's error.


def record_spans(
    strip: Strip, task: Task, finished: FinishedItems, *, failed: bool = False
) -> str | None:
    """Add these items, which begin at the task's `start`, to the dashboard's strip.

    Return the last one's input as text. It is looked up only if that item failed or was slow.
    """
    if not finished.items:
        return None
    if finished.items > 1:
        strip.add_quick(finished.began, finished.last_began, finished.items - 1)
    text = finished.input
    if not text and (failed or finished.ended - finished.last_began >= NOTABLE):
        text = task.input_at(task.start + finished.items - 1)
    strip.add(finished.last_began, finished.ended, text, failed=failed)
    return text


def _keep(task: Task, position: int, piece: Piece) -> None:
    """Add results that begin at this position in the chunk to a map's partial results."""
    job = task.job
    if not job.partial_results:
        return
    offset = job.first + task.index * job.chunk_size
    if not (task.chunk and task.chunk.restored):
        job.partial_results.add(offset + position, piece)
        return
    values = _read_if_possible(piece)
    for place, value in zip(
        task.chunk.to_run[position : position + len(values)], values, strict=True
    ):
        job.partial_results.add(offset + place, [value])


def _read_if_possible(piece: Piece) -> list[object]:
    with contextlib.suppress(Exception):  # The task fails with it as its pieces are joined.
        return partial.read(piece)
    return []


def keep_early_results(task: Task, count: int, piece: Piece) -> None:
    """Keep the results of a chunk's next `count` items, which then need never be run again."""
    task.pieces = task.pieces or {}
    task.pieces[task.start] = piece
    if task.chunk:
        task.chunk.save(task.start, _read_if_possible(piece))
    _keep(task, task.start, piece)
    task.start += count
    task.job.count(count)


def task_returned(queue: TaskQueue, task: Task, value: Any, pickled: bytes | None = None) -> bool:
    """Settle a task whose items returned. Return False if it must be queued again for more."""
    job, count = task.job, task.stop - task.start
    if task.chunk:
        task.chunk.save(task.start, [value] if task.way == ONCE else value[len(value) - count :])
    if results := job.partial_results:
        _keep(task, task.stop - len(value), pickled if results.streams and pickled else value)
    if task.error:
        task.start = task.stop
        return _advance(queue, task, count, 0)
    if task.pieces:
        try:
            value = _join_pieces(task, task.pieces, value)
        except Exception as error:
            task_raised(queue, task, error, None, None)
            return True
    if task.chunk and task.chunk.restored:
        value = task.chunk.merge(value)
    job.count(count)
    if not job.is_over:
        queue.deliver(job.finish, task.index, True, value)
    return True


def _join_pieces(task: Task, pieces: dict[int, Piece], last: list[object]) -> list[object]:
    """Return a chunk's results, from those that were sent ahead and those of its last outcome."""
    job, begins = task.job, task.stop - len(last)
    values: list[object] = []
    for start, piece in pieces.items():
        if start < begins:
            values += partial.read(piece)
    values += last
    # The partial results now hold these same objects, in place of their pickles.
    if job.partial_results and not job.partial_results.streams:
        offset = job.first + task.index * job.chunk_size
        for start in () if task.chunk and task.chunk.restored else (*pieces, begins):
            job.partial_results.pieces.pop(offset + start, None)
        _keep(task, 0, values)
    return values


def _advance(queue: TaskQueue, task: Task, done: int, failed: int) -> bool:
    """Move a task that has an error on to its next range of items, or else deliver the error.

    Return whether the task is finished.
    """
    ranges = [(task.start, task.stop), *task.later]
    ranges = [(start, stop) for start, stop in ranges if start < stop]
    task.job.progress.went_wrong("failed")
    task.job.count(done, failed)
    if ranges:
        task.start, task.stop = ranges[0]
        task.later = tuple(ranges[1:])
    elif not task.job.is_over:
        queue.deliver(task.job.finish, task.index, False, task.error)
    return not ranges


def _note_failure(
    task: Task, error: BaseException, position: int | None, text: str | None, *, crashed: bool
) -> None:
    """Record a failure for `mpnb.partial_results` and for `%mpnb debug`."""
    job = task.job
    if job.partial_results:
        job.partial_results.mark_incomplete(error)
    is_first = not (job.partial_results and job.has_failed)  # A map raises only its first error.
    if is_first and type(error).__name__ not in ("BdbQuit", "KeyboardInterrupt"):
        failure = crash.Failure(text or job.name, task.again(position), crashed, job.origin.cell)
        crash.last_failure[:] = [failure]
    job.has_failed = True


def task_raised(
    queue: TaskQueue, task: Task, error: BaseException, position: int | None, text: str | None
) -> None:
    """Deliver an item's exception. As without mpnb, the rest of its chunk is not run."""
    if task.job.is_over:
        return
    if text and not text.startswith(_RERAISES):
        inputs.add_note(error, f"The input was {text}")
    _note_failure(task, error, position, text, crashed=False)
    task.job.count(0, 1, task.left - 1)
    queue.deliver(task.job.finish, task.index, False, task.error or error)


def item_lost(
    queue: TaskQueue,
    task: Task,
    error: BaseException,
    position: int,
    text: str | None,
    *,
    crashed: bool = False,
) -> bool:
    """Fail only the item that a worker was lost in. Return whether the task is finished."""
    _note_failure(task, error, position, text, crashed=crashed)
    task.error = task.error or error
    if not task.job.partial_results:  # No one could get the other results of its chunk.
        task.job.count(0, 1, task.left - 1)
        queue.deliver(task.job.finish, task.index, False, error)
        return True
    # Earlier items whose results died with the worker run again first, and then the later ones.
    task.later = ((position + 1, task.stop), *task.later)
    task.stop = position
    return _advance(queue, task, 0, 1)


def chunk_lost(task: Task, error: BaseException, position: int | None, text: str | None) -> None:
    """Count a whole chunk as lost with its worker. The caller delivers the error to the job."""
    _note_failure(task, error, position, text, crashed=True)
    task.job.count(0, 1, task.left - 1)
