"""Runs a `DataLoader`'s iterator on mpnb's workers and channels, in the kernel.

torch's iterator already knows how to hand out indices, read ahead and put batches in order, and all
of that is kept. Two things change, both in `init`, which wraps its constructor. It is given a
`Context` whose processes and queues are mpnb's, so that workers get the notebook's code. And the
instance gets a subclass, `MonitoredIterator`, that adds crash reports, clean interrupts and the
fallback.

    kernel                                             each worker
    torch's iterator, in the loop's thread             torch's `_worker_loop`
      Requests.put --> "outbox" thread --- indices --> WorkerEnd.get
                                                       fetching.fetch_samples
      Inbox.get <----- "inbox" thread <--- batches --- "outbox" thread <-- WorkerEnd.put

Each worker has its own channel and its own threads (see `batches`), where torch has one result
queue for all. So a worker can be ended at any moment without leaving a lock held. With
`pin_memory`, torch's pinning thread is the one that reads the inbox.

An iterator is in one of four states:

    postponed      `tqdm.auto` made it and may never read it, so its workers start at first use
    with workers   the usual one; each wait is cut into slices, to look for deaths and the switch
    in the kernel  the single-process switch is on, and `_kernel_loading` fetches each batch
    aborted        its workers were ended, and `_aborted_because` says why

What must always hold:

- No batch is lost in silence. After an interrupt or a death the iterator is aborted, and
  raises if it is read. A persistent loader starts new workers for its next epoch.
- `Context.sent` has the indices of every batch that was asked for and not yet yielded. When the
  switch is turned on in mid-epoch, `_hand_over` uses it to finish the epoch in the same order.
- Only the process that started the workers shuts them down.

The code relies on torch's private attributes. Chief among them is `_task_info`, which maps a
batch's number to `(worker,)` while it is being loaded, and to `(worker, batch)` if it arrives ahead
of its turn.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import _DatasetKind, _utils, dataloader

from mpnb.base import log
from mpnb.base.host import host
from mpnb.base.patching import Stock
from mpnb.channel.slot import STARTING
from mpnb.fallback import switch
from mpnb.namespace.bytecode import Reads
from mpnb.namespace.cells import record
from mpnb.pytorch import epochs, fetching, persistence
from mpnb.pytorch.context import Context, LoaderWithContext, is_known_worker_loop
from mpnb.pytorch.kernel_loading import KernelLoading
from mpnb.pytorch.metering import Meter
from mpnb.serialize.inspection import survey
from mpnb.start.in_kernel import popen
from mpnb.start.in_kernel.warm import mode, warm
from mpnb.state.sender import GlobalsSender
from mpnb.workers import crash
from mpnb.workers.group import Group
from mpnb.workers.in_kernel import why
from mpnb.workers.in_kernel.worker import Worker, end_all

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_SLICE = 0.05  # Seconds to wait for a batch between looks at the workers and the switch.

why.PARTS[dataloader.DataLoader] = persistence.parts_of


class _HandOver(Exception):
    """Breaks out of torch's wait for a batch, so that the kernel can take over the loading."""


class MonitoredIterator:
    """Overrides parts of torch's multiprocessing iterator, before which it is mixed in.

    Methods take `self: Any` because they use that class's private attributes.
    """

    _context: Context | None = None
    _kernel_loading: KernelLoading | None = None
    _aborted_because: str | None = None
    _sent_values: persistence.SentToWorkers | None = None
    _owner_pid: int | None = None

    def _begin(self: Any, stock: Stock, loader: DataLoader) -> None:
        """Set the iterator up from scratch, with workers or, under the fallback, without.

        `stock` is torch's own constructor.
        """
        __tracebackhide__ = True
        self._stock_init, self._init = stock, loader.worker_init_fn
        self._context = self._kernel_loading = self._aborted_because = None
        self._owner_pid = os.getpid()
        # After a hand-over, by batch number: `(indices,)`, or `(indices, batch)` if it arrived.
        self._unyielded: dict[int, tuple[object, ...]] = {}
        self._shutdown = True  # Until there is something to shut down.
        if switch.is_on():
            dataloader._BaseDataLoaderIter.__init__(self, loader)
            self._meter.new_epoch(loader, None)
            self._workers = list[Any]()
            self._kernel_loading = KernelLoading(self, self._init)
            dataloader._BaseDataLoaderIter._reset(self, loader, first_iter=True)
            return
        try:
            self._start_workers(stock, loader)
        except BaseException:
            self._abort("its workers could not be started")
            raise

    def _start_workers(self: Any, stock: Stock, loader: DataLoader) -> None:
        """Run torch's constructor with mpnb's context in place of the loader's own."""
        __tracebackhide__ = True
        real = loader.multiprocessing_context or torch.multiprocessing
        group = Group("loader", loader.num_workers, real.get_start_method())
        group.note_initializers(loader.worker_init_fn)
        if self._meter.variable:
            group.title += f" ({self._meter.variable})"
        self._meter.new_epoch(loader, group.title)
        self._context = context = Context(real, group, self._meter)
        self._history = epochs.history_of(type(loader.dataset).__name__)
        construct = functools.partial(stock, self, LoaderWithContext(loader, context))
        if context.is_postponed:  # torch draws its seeds and its first indices all the same.
            construct()
            self._hide_workers_from_torch()
            return
        sender = self._launch(construct)
        if loader.persistent_workers:
            self._sent_values = persistence.SentToWorkers(loader, sender, group.title)

    def _start_postponed(self: Any) -> None:
        """Start the workers of a postponed iterator, now that it is being read."""
        __tracebackhide__ = True
        self._context.group.made_at = time.monotonic()
        try:
            self._launch(functools.partial(self._context.start_postponed, self._workers))
        except BaseException:
            self._abort("its workers could not be started")
            raise

    def _launch(self: Any, start_processes: Callable[[], object]) -> GlobalsSender:
        """Call `start_processes`, and begin to measure what the workers cost.

        Returns the sender that packed their state.
        """
        __tracebackhide__ = True
        began, cpu = time.perf_counter(), time.thread_time()
        context: Context = self._context
        group = context.group
        record.note_workers_started()
        # A start that happens once is no reason to do without workers.
        self._is_one_off = not self._history.epochs or (
            mode() == "template" and not warm.settled.is_set()
        )
        with popen.starting_soon(group, group.size):
            sender = group.sender
            start_processes()
        self._hide_workers_from_torch()
        context.finish_starting()
        self._shares = None if group.forked else sender.snapshot.shares
        epochs.note_device_tensors(sender.device_paths)
        # What the epoch costs, for `_end_epoch`. The workers' slots hold running totals, so each
        # `_before` is the total at the end of the last epoch.
        self._began, self._fetched_before = began, 0.0
        self._waited = 0.0 if self._is_one_off else time.perf_counter() - began
        self._cpu = 0.0 if self._is_one_off else time.thread_time() - cpu
        self._workers_cpu_before = 0.0
        self._meter.note_start(time.perf_counter() - began, [])
        for worker in context.workers:
            worker.can_hand_over = functools.partial(_can_hand_over, weakref.ref(self))
        return sender

    def _hide_workers_from_torch(self: object) -> None:
        """Take the workers off the list that torch's SIGCHLD handler checks.

        The handler would raise at any line of the notebook, and name only a pid.
        """
        with contextlib.suppress(ValueError):  # torch has not registered them.
            _utils.signal_handling._remove_worker_pids(id(self))
        self._worker_pids_set = False

    def _reset(self: Any, loader: DataLoader, first_iter: bool = False) -> None:
        """Begin an epoch. torch calls this from its constructor, and to reuse a persistent one."""
        __tracebackhide__ = True
        if not first_iter and self._must_start_again():
            self._abort("it was started again")
            self._begin(self._stock_init, loader)
        elif self._kernel_loading:
            dataloader._BaseDataLoaderIter._reset(self, loader, first_iter)
            self._meter.new_epoch(loader, None)
            self._unyielded = {}
            self._kernel_loading.new_epoch()
        else:
            if self._sent_values and not first_iter:
                self._sent_values.warn_if_stale(loader)
            self._context.sent.clear()
            self._origin = host.origin
            self._began = time.perf_counter()
            if not first_iter:
                self._meter.new_epoch(loader, self._context.group.title)
            try:
                super()._reset(loader, first_iter)  # type: ignore[misc]
                if not first_iter:
                    self._meter.note_start(time.perf_counter() - self._began, self._context.workers)
            except _HandOver:
                self._reset(loader)
            except KeyboardInterrupt:
                self._abort("it was interrupted", "interrupt")
                raise

    def _must_start_again(self: Any) -> bool:
        """Whether a persistent iterator is unfit for another epoch as it is."""
        if self._aborted_because or switch.is_on() != bool(self._kernel_loading):
            return True
        if self._context and any(w.ended_by == "stop" for w in self._context.workers):
            return not self._kernel_loading
        # An interrupt in the loop's body left the workers reading ahead, which may never end.
        return (
            not self._kernel_loading
            and self._origin.was_interrupted
            and self._tasks_outstanding > 0
        )

    def _abort(self: Any, reason: str, ended_by: str = "terminate") -> None:
        """End the workers at once. `reason` is shown if the iterator is read again."""
        self._aborted_because = reason
        if self._context:
            self._hide_workers_from_torch()
            end_all(self._context.workers, ended_by, patience=0)
            with contextlib.suppress(AttributeError):  # The constructor did not get far.
                self._shutdown_workers()

    def _shutdown_workers(self: Any) -> None:
        if self._owner_pid == os.getpid():  # A forked worker may collect one that it inherited.
            super()._shutdown_workers()  # type: ignore[misc]

    def __next__(self: Any) -> object:
        __tracebackhide__ = True
        try:
            self._origin = host.origin
            return super().__next__()  # type: ignore[misc]
        except KeyboardInterrupt:  # Wherever it fell, a batch may have been lost with it.
            if not self._kernel_loading:
                self._abort("it was interrupted", "interrupt")
            raise

    def _next_data(self: Any) -> object:
        __tracebackhide__ = True
        if self._context and self._context.is_postponed:
            self._start_postponed()
        next_batch = functools.partial(fetching.next_nonempty_batch, self, self._next_batch)
        return self._meter.next(next_batch, is_starting=self._is_starting())

    def _is_starting(self: Any) -> bool:
        return bool(self._context) and any(w.slot.state == STARTING for w in self._context.workers)

    def _next_batch(self: Any) -> object:
        """Return the next batch, from a worker or from the kernel, and time a wait for workers."""
        __tracebackhide__ = True
        if self._kernel_loading:
            return self._next_in_kernel()
        if self._aborted_because:
            raise RuntimeError(
                f"This DataLoader iterator cannot go on, as {self._aborted_because}. "
                "Iterate over the loader again."
            )
        began, cpu = time.perf_counter(), time.thread_time()
        starting = self._is_one_off and self._is_starting()
        try:
            self._check_switch()
            return super()._next_data()  # type: ignore[misc]
        except _HandOver:
            self._hand_over()
        finally:
            if not starting:
                self._waited += time.perf_counter() - began
                self._cpu += time.thread_time() - cpu
            if not self._task_info and not self._aborted_because:
                self._end_epoch()
        return self._next_in_kernel()

    def _end_epoch(self: Any) -> None:
        """Add the epoch's costs to the dataset's history, and show what the workers printed."""
        workers = self._context.workers
        fetched = sum(worker.slot.busy_seconds for worker in workers)
        if fetched == self._fetched_before or not self._meter.is_shown:
            return

        def cpu_to_start(worker: Worker) -> float:
            return 0 if self._is_one_off else float(worker.slot.cpu_to_start)

        # Workers run side by side, so only the one with the most overhead counts.
        workers_cpu = max(worker.slot.cpu_between + cpu_to_start(worker) for worker in workers)
        cpu = self._cpu + workers_cpu - self._workers_cpu_before
        is_first_epoch = not self._fetched_before
        starting = max(map(cpu_to_start, workers)) if is_first_epoch else 0.0
        self._history.note_times(self._waited, fetched - self._fetched_before, cpu, starting)
        self._waited = self._cpu = 0.0
        self._fetched_before, self._workers_cpu_before = fetched, workers_cpu
        if self._persistent_workers or time.perf_counter() - self._began > 1:
            self._history.note_memory(workers)
        for worker in workers:
            worker.drain()

    def _process_data(self: Any, data: Any, *args: Any) -> Any:
        """Forget the indices of the batch that is about to be yielded. Raise if it failed."""
        __tracebackhide__ = True
        sent = self._context.sent
        done = [sent.pop(number) for number in list(sent) if number not in self._task_info]
        if not isinstance(data, torch._utils.ExceptionWrapper):
            return super()._process_data(data, *args)  # type: ignore[misc]
        # torch still does its bookkeeping and asks for the next batch, but has nothing to raise.
        super()._process_data(None, *args)  # type: ignore[misc]
        self._remember_failure(done, crashed=False)
        fetching.raise_from_worker(data)

    def _remember_failure(self: Any, indices: list[object], *, crashed: bool) -> None:
        """Record a failed batch for `%mpnb debug`, with a way to load it again if there is one."""
        again, name = None, f"a batch of {type(self._dataset).__name__}"
        if indices and self._dataset_kind == _DatasetKind.Map:
            again = functools.partial(KernelLoading(self, self._init).fetch, indices[-1])
        crash.last_failure[:] = [crash.Failure(name, again, crashed, host.origin.cell)]

    def _try_get_data(self: Any, timeout: float = 1.0) -> tuple[bool, object]:
        """Wait for a batch, in slices. Returns whether one came, and what the queue gave."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while True:
            try:
                seconds = max(0, min(_SLICE, deadline - time.monotonic()))
                return True, self._data_queue.get(timeout=seconds)
            except queue.Empty:
                pass
            except Exception:
                self._abort("a batch was lost")
                raise
            self._check_workers()
            self._check_switch()
            if time.monotonic() >= deadline:
                return False, None

    def _check_workers(self: Any) -> None:
        """Abort and raise if a worker that is still needed has ended."""
        __tracebackhide__ = True
        for number, worker in enumerate(self._context.workers):
            if worker.ended.is_set() and (self._workers_status[number] or self._persistent_workers):
                waiting = [n for n, info in self._task_info.items() if info == (number,)]
                if worker.ended_by == "stop":
                    self._meter.note_stop()
                else:
                    lost = [self._context.sent[n] for n in waiting[:1]]
                    self._remember_failure(lost, crashed=True)
                self._abort("a worker died")
                if start_error := worker.take_start_error():
                    raise start_error
                ended = (
                    "It was stopped by the user."
                    if worker.ended_by == "stop"
                    else f"exit code {worker.exit_code}"
                )
                raise RuntimeError(
                    f"DataLoader worker (pid {worker.pid}) exited unexpectedly.\n"
                    f"{worker.report or ended}"
                )

    # The fallback.

    def _obstacle(self: Any) -> str | None:
        """Say why the kernel cannot take over from the workers, or None if it can."""
        if self._dataset_kind == _DatasetKind.Iterable:
            return "an iterable dataset cannot be taken up in mid-stream"
        if self._shares is None:
            self._shares = self._reaches_shared_things()
        return switch.SHARES if self._shares else None

    def _check_switch(self: Any) -> None:
        """Raise `_HandOver` if the single-process switch is on and the kernel can take over."""
        if not switch.is_on():
            return
        if not (reason := self._obstacle()):
            raise _HandOver
        switch.leave_running(self._context.group.title, reason)

    def _reaches_shared_things(self: Any) -> bool:
        """Whether the loader's parts, or their globals, hold a lock, a queue or a shared value."""
        sender = self._context.group.sender
        reads, shares = survey([self._dataset, self._collate_fn, self._init])
        with sender.lock:
            sender.reach(Reads(names=reads.names))
            return shares or bool(sender.snapshot.shares)

    def _hand_over(self: Any) -> None:
        """End the workers, keep their finished batches, and leave the rest to the kernel."""
        context = self._context
        end_all(context.workers, "hand-over", patience=0)
        for reader in context.inbox.readers:
            reader.join(5)
        # This ends when the queue is empty. A batch that did not arrive whole is loaded again.
        with log.ignoring(Exception, doing="collecting finished batches"):
            while True:
                number, data = self._data_queue.get(timeout=0)
                if len(self._task_info.get(number, ())) == 1:
                    self._task_info[number] += (data,)
        self._unyielded = {
            n: (context.sent[n], *info[1:]) for n, info in sorted(self._task_info.items())
        }
        self._abort("it was handed over", "hand-over")
        self._aborted_because, self._kernel_loading = None, KernelLoading(self, self._init)
        self._task_info = {None: ()}  # Not empty, or `_next_batch` would take the epoch for over.

    def _next_in_kernel(self: Any) -> object:
        """Return the next batch under the fallback, beginning with those left by a hand-over."""
        __tracebackhide__ = True
        if self._unyielded:
            earliest = next(iter(self._unyielded))
            index, *loaded = self._unyielded.pop(earliest)
        else:
            index, loaded = self._next_index(), []
        try:
            fetch = functools.partial(self._kernel_loading.fetch, index)
            data = loaded[0] if loaded else self._meter.in_kernel(fetch)
            if isinstance(data, torch._utils.ExceptionWrapper):
                fetching.raise_from_worker(data)
        except Exception as error:
            if not isinstance(error, StopIteration):
                self._remember_failure([index], crashed=False)
            raise
        return _utils.pin_memory.pin_memory(data) if self._pin_memory else data


def _can_hand_over(reference: weakref.ref[Any]) -> bool:
    return (iterator := reference()) is not None and not iterator._obstacle()


@functools.cache
def _monitored(kind: type) -> type:
    """Make a subclass of torch's iterator that has the mixin, and goes by the same name."""
    return type(kind.__name__, (MonitoredIterator, kind), {"__module__": kind.__module__})


def init(stock: Stock, iterator: Any, loader: DataLoader) -> None:
    """Wrap the constructor of torch's multiprocessing iterator.

    The iterator is left as it is if mpnb does not know torch's worker loop or the start method.
    """
    __tracebackhide__ = True
    context = loader.multiprocessing_context or torch.multiprocessing
    if (
        not is_known_worker_loop(_utils.worker._worker_loop)
        or context.get_start_method() not in popen.METHODS
    ):
        stock(iterator, loader)
        return
    if not isinstance(iterator, MonitoredIterator):
        iterator.__class__ = _monitored(iterator.__class__)
    iterator._meter = Meter(iterator, loader)
    iterator._begin(stock, loader)
