"""What becomes of items that finish or fail, whether a worker or the kernel ran them."""

from __future__ import annotations

from typing import Any

from mpnb.pools import partial
from mpnb.pools.in_kernel.jobs import Task
from mpnb.pools.in_kernel.progress import Strip
from mpnb.pools.in_kernel.task_queue import TaskQueue
from mpnb.pools.items import FinishedItems
from mpnb.pools.partial import Piece
from mpnb.pools.protocol import NOTABLE
from mpnb.workers import crash, inputs

_RERAISES = "_helper_reraises_exception("  # The task by which `imap` passes on its input's error.


def draw(strip: Strip, task: Task, stretch: FinishedItems, *, failed: bool = False) -> str | None:
    """The stretch begins at the task's `start`. Returns the input of an item that failed."""
    if not stretch.items:
        return None
    if stretch.items > 1:
        strip.add_quick(stretch.began, stretch.last_began, stretch.items - 1)
    text = stretch.input
    if not text and (failed or stretch.ended - stretch.last_began >= NOTABLE):
        text = task.input_at(task.start + stretch.items - 1)
    strip.add(stretch.last_began, stretch.ended, text, failed=failed)
    return text


def _keep(task: Task, position: int, piece: Piece) -> None:
    if (job := task.job).finished:
        job.finished.add(job.first + task.index * job.chunk_size + position, piece)


def ahead(task: Task, count: int, piece: Piece) -> None:
    """These items of a chunk need never be run again."""
    task.pieces = task.pieces or {}
    task.pieces[task.start] = piece
    _keep(task, task.start, piece)
    task.start += count
    task.job.count(count)


def returned(queue: TaskQueue, task: Task, value: Any, pickled: bytes | None = None) -> bool:
    """Returns whether that is the end of the task. If not, it must be queued again."""
    job, count = task.job, task.stop - task.start
    if finished := job.finished:
        _keep(task, task.stop - len(value), pickled if finished.streams and pickled else value)
    if task.error:
        task.start = task.stop
        return _go_on(queue, task, count, 0)
    if task.pieces:
        try:
            value = _whole(task, task.pieces, value)
        except Exception as error:
            raised(queue, task, error, None, None)
            return True
    job.count(count)
    if not job.is_over:
        queue.deliver(job.finish, task.index, True, value)
    return True


def _whole(task: Task, pieces: dict[int, Piece], last: list[Any]) -> list[Any]:
    job, begins = task.job, task.stop - len(last)
    values: list[Any] = []
    for start, piece in pieces.items():
        if start < begins:
            values += partial.read(piece)
    values += last
    if job.finished and not job.finished.streams:  # The same objects, in place of their pickles.
        offset = job.first + task.index * job.chunk_size
        for start in *pieces, begins:
            job.finished.pieces.pop(offset + start, None)
        _keep(task, 0, values)
    return values


def _go_on(queue: TaskQueue, task: Task, done: int, failed: int) -> bool:
    ranges = [r for r in ((task.start, task.stop), *task.later) if r[0] < r[1]]
    task.job.progress.went_wrong("failed")
    task.job.count(done, failed)
    if ranges:
        (task.start, task.stop), task.later = ranges[0], tuple(ranges[1:])
    elif not task.job.is_over:
        queue.deliver(task.job.finish, task.index, False, task.error)
    return not ranges


def _note_failure(
    task: Task, error: BaseException, position: int | None, text: str | None, *, crashed: bool
) -> None:
    job = task.job
    if job.finished:
        job.finished.cut_short(error)
    is_first = not (job.finished and job.has_failed)  # A map raises only its first.
    if is_first and type(error).__name__ not in ("BdbQuit", "KeyboardInterrupt"):
        failure = crash.Failure(text or job.name, task.again(position), crashed, job.origin.cell)
        crash.last_failure[:] = [failure]
    job.has_failed = True


def raised(
    queue: TaskQueue, task: Task, error: BaseException, position: int | None, text: str | None
) -> None:
    """As without mpnb, the rest of its chunk is not run."""
    if task.job.is_over:
        return
    if text and not text.startswith(_RERAISES):
        inputs.add_note(error, f"The input was {text}")
    _note_failure(task, error, position, text, crashed=False)
    task.job.count(0, 1, task.left - 1)
    queue.deliver(task.job.finish, task.index, False, task.error or error)


def ended(
    queue: TaskQueue,
    task: Task,
    error: BaseException,
    position: int,
    text: str | None,
    *,
    crashed: bool = False,
) -> bool:
    """Its worker has gone, and only that item is to fail. Returns as `returned` does."""
    _note_failure(task, error, position, text, crashed=crashed)
    task.error = task.error or error
    if not task.job.finished:  # No one could get the other results of its chunk.
        task.job.count(0, 1, task.left - 1)
        queue.deliver(task.job.finish, task.index, False, error)
        return True
    task.later, task.stop = ((position + 1, task.stop), *task.later), position
    return _go_on(queue, task, 0, 1)


def crashed(task: Task, error: BaseException, position: int | None, text: str | None) -> None:
    """Its worker died, and its whole chunk is lost. The caller tells the job."""
    _note_failure(task, error, position, text, crashed=True)
    task.job.count(0, 1, task.left - 1)
