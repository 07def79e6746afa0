"""Counts and times a loader's epochs, in the kernel, and lists each as a job.

It records the batches, the time that the loop waits for them, and the slowest samples. Loaders with
`num_workers=0` are metered too, by the two wrappers at the end.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from mpnb.base.host import host
from mpnb.base.patching import Stock
from mpnb.pools.in_kernel.progress import Progress
from mpnb.pytorch import epochs, fetching, naming
from mpnb.workers.in_kernel.worker import Running, Worker

_CALLERS = 10  # How many frames are searched for tqdm's.
UNMETERED = "_mpnb_unmetered"  # An attribute of the loaders that `%mpnb tune` tries.


class Fetched(NamedTuple):
    """How the loading of one batch went. A worker sends this with each."""

    began: float
    ended: float
    failed: bool
    slowest: list[tuple[float, str]]


def _length(sampler: Any) -> int | None:
    """Return the number of batches, if the sampler is torch's own and knows it.

    Another sampler's `__len__` may draw its batches, and use up random numbers.
    """
    for part in sampler, getattr(sampler, "sampler", sampler):
        if type(part).__module__.partition(".")[0] not in ("torch", "builtins", "numpy"):
            return None
    with contextlib.suppress(Exception):
        return len(sampler)
    return None


def _may_never_be_read() -> bool:
    """Whether `tqdm.auto` is making this iterator.

    tqdm keeps that one for `async for`, and makes another for a plain loop.
    """
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), _CALLERS)
    callers = ((f.f_globals.get("__name__"), f.f_code.co_name) for f, _ in frames)
    return ("tqdm.asyncio", "__init__") in callers


def _is_left(iterator: Callable[[], object], loader: Callable[[], object]) -> bool:
    """Whether only a persistent loader holds its iterator, as after `break` or a peek.

    Any other iterator is collected at that point, which closes its epoch.
    """
    if (owner := loader()) is None or vars(owner).get("_iterator") is not iterator():
        return False
    return sys.getrefcount(iterator()) <= 2  # The loader's reference, and the argument.


class Meter:
    """Measures one iterator. A persistent loader has the same iterator for every epoch."""

    def __init__(self, iterator: object, loader: Any) -> None:
        self.variable = naming.variable_of(loader)
        self.name = self.variable or f"DataLoader({type(loader.dataset).__name__})"
        self.is_shown = not (host.in_worker or hasattr(loader, UNMETERED))
        # A persistent loader gives tqdm the same iterator again, so that one is always read.
        self.is_unread = not loader.persistent_workers and _may_never_be_read()
        self._title: str | None = None
        self._num_workers = loader.num_workers
        self._epoch = Progress(self.name)
        # Seconds in `next`, seconds in the loop's body, and when `next` last returned.
        self._waited = self._looped = self._returned_at = 0.0
        self._is_left = functools.partial(_is_left, weakref.ref(iterator), weakref.ref(loader))
        weakref.finalize(iterator, self.close_epoch).atexit = False

    def new_epoch(self, loader: Any, title: str | None) -> None:
        """Close the last epoch's job and open another.

        `title` is that of the group of workers, or None if the kernel loads.
        """
        self.close_epoch()
        epoch = self._epoch = Progress(self.name)
        epoch.unit, epoch.outcome, epoch.in_kernel = "batches", "stopped", title is None
        epoch.is_abandoned = self._is_left
        epoch.total = _length(loader._index_sampler)
        self._waited = self._looped = 0.0
        self._returned_at, self._pace = 0.0, epochs.pace_of(self.name, host.origin.cell)
        self._title = title
        if not self.is_unread:
            self._show()

    def _show(self) -> None:
        if self.is_shown:
            self._epoch.enlist("loader", self._title or self.name)
            self._epoch.begin()

    def note_start(self, seconds: float, workers: list[Worker]) -> None:
        """Count the time taken to start or resume the workers as waiting."""
        self._waited += seconds
        self._returned_at = time.perf_counter()
        for worker in workers:
            self.add_worker(worker)

    def add_worker(self, worker: Worker) -> None:
        """Show a worker as working on this epoch."""
        worker.job, worker.subject = self._epoch.id, self.name
        self._epoch.strip(worker)
        if not worker.ended.is_set():
            worker.running = functools.partial(_running, worker)

    def note_fetched(self, worker: Worker | None, number: int, fetched: Fetched) -> None:
        """Add a batch to the timeline of its worker, or of the kernel if that is None."""
        epoch = self._epoch
        began, ended, failed, slowest = fetched
        if began >= epoch.started:  # Not one that was read ahead for the epoch before.
            epoch.strip(worker).add(began, ended, f"batch {number}", failed=failed)
            self._pace.loading += ended - began
            if slowest:
                # A sample that is in both keeps its longer time.
                worst = {text: seconds for seconds, text in sorted([*epoch.slowest, *slowest])}
                ranked = sorted(((seconds, text) for text, seconds in worst.items()), reverse=True)
                epoch.slowest = tuple(ranked[: fetching.SLOWEST_KEPT])

    def in_kernel(self, fetch: Callable[[], object]) -> object:
        """Call `fetch`, and record its batch as a worker's would be."""
        __tracebackhide__ = True
        epoch, began, failed = self._epoch, time.time(), True
        number = epoch.done + epoch.failed

        def running() -> Running:
            return Running(None, f"batch {number}", began, 0)

        epoch.hand_over()
        epoch.strip(None)
        epoch.running_here.append(running)
        outer, fetching.timed.slowest = fetching.timed.slowest, []
        try:
            batch, failed = fetch(), False
            return batch
        except StopIteration:
            began = 0  # There was no batch, so `note_fetched` must ignore it.
            raise
        finally:
            epoch.running_here.remove(running)
            slowest, fetching.timed.slowest = fetching.timed.slowest or [], outer
            self.note_fetched(None, number, Fetched(began, time.time(), failed, slowest))

    def next(self, next_batch: Callable[[], object], *, is_starting: bool = False) -> object:
        """Call `next_batch` for the user's loop, and count the batch and the wait for it.

        With `is_starting`, the wait may be for a worker to start, and is not the dataset's.
        """
        __tracebackhide__ = True
        if self.is_unread:
            self.is_unread = False
            self._show()
        epoch, began = self._epoch, time.perf_counter()
        looped = began - self._returned_at if self._returned_at and epoch.is_running else 0
        epoch.hold(epoch)
        epoch.begin()
        epoch.is_waited_for = True
        try:
            batch = next_batch()
        except StopIteration:
            epoch.outcome = "failed" if epoch.failed else "done"
            epoch.total = epoch.done + epoch.failed
            self._note_wait(began, looped)
            self._check_pace(is_over=True)
            epoch.close()
            raise
        except BaseException as error:
            if isinstance(error, Exception) and not epoch.was_stopped:
                epoch.failed, epoch.outcome = epoch.failed + 1, "failed"
            epoch.close()
            raise
        finally:
            epoch.is_waited_for = False
        waited = self._note_wait(began, looped)
        if epoch.done and not is_starting:
            self._pace.note(waited, looped)
            self._check_pace(is_over=False)
        epoch.done += 1
        return batch

    def _note_wait(self, began: float, looped: float) -> float:
        """Add a wait and the loop's body before it to the totals. Returns the wait, in seconds."""
        self._returned_at = time.perf_counter()
        waited = self._returned_at - began
        self._waited += waited
        self._looped += looped
        self._epoch.waiting_share = self._waited / (self._waited + self._looped or 1)
        return waited

    def _check_pace(self, *, is_over: bool) -> None:
        """Report a slow loader, unless it is hidden or the fallback has taken its workers away."""
        if self.is_shown and not (self._epoch.in_kernel and self._num_workers):
            slowest = self._epoch.slowest
            self._pace.report_if_slow(self.variable, self._num_workers, slowest, is_over=is_over)

    def note_stop(self) -> None:
        self._epoch.was_stopped = True

    def close_epoch(self) -> None:
        self._epoch.close()


def _running(worker: Worker) -> Running | None:
    """Say which sample a worker is reading, from its slot."""
    slot = worker.slot
    if not slot.since:
        return None
    text = slot.input.decode(errors="replace") or (worker.sample and f"sample {worker.sample}")
    return Running(None, text, slot.since, 0)


def init_without_workers(stock: Stock, iterator: Any, loader: object) -> None:
    """Wrap the constructor of torch's single-process iterator, to give it a meter."""
    __tracebackhide__ = True
    stock(iterator, loader)
    if not host.in_worker:
        iterator._mpnb_meter = Meter(iterator, loader)
        iterator._mpnb_meter.new_epoch(loader, None)


def next_without_workers(stock: Stock, iterator: object) -> object:
    """Wrap the single-process iterator's `_next_data`, to count batches and skip empty ones."""
    __tracebackhide__ = True
    fetch = functools.partial(stock, iterator)
    if meter := vars(iterator).get("_mpnb_meter"):
        fetch = functools.partial(meter.in_kernel, fetch)
        return meter.next(functools.partial(fetching.next_nonempty_batch, iterator, fetch))
    return fetching.next_nonempty_batch(iterator, fetch)
