"""Reads a batch's samples, in a worker or the kernel, and brings a worker's errors back.

mpnb reads the samples one by one itself, so that it can say which is being read, time it, try it
again (`sample_retries`) and leave it out (`skip_bad_samples`). The functions that take `stock` wrap
one of torch's: see `mpnb.integrations.torch`.
"""

from __future__ import annotations

import bisect
import reprlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from mpnb.base import journal, log
from mpnb.base.errors import TransferError, one_line
from mpnb.base.options import options
from mpnb.base.patching import Stock
from mpnb.channel.slot import encode
from mpnb.output import tracebacks
from mpnb.pytorch import naming, storages
from mpnb.workers import crash, inputs
from mpnb.workers.in_worker.bootstrap import this_worker
from mpnb.workers.repeated_draws import Draws, globals_read_by

_SLOW = 0.001  # Samples that take fewer seconds are not listed.
SLOWEST_KEPT = 5


class _Timed(threading.local):
    # The slowest samples of the batch that this thread is reading. Whoever wants them sets a new
    # list before each batch: `WorkerEnd.get` in a worker, `Meter.in_kernel` in the kernel.
    slowest: list[tuple[float, str]] | None = None


timed = _Timed()


class NothingLeft:
    """Stands for a batch whose every sample was skipped."""

    def __init__(self, last_error: object) -> None:
        self.last_error = last_error


def _key_bytes(key: object) -> bytes:
    """Describe a sample's key briefly enough for the worker's slot."""
    return b"%d" % key if type(key) is int else reprlib.repr(key).encode()[:127]


def _reads_one_by_one(dataset: Any) -> bool:
    """Whether torch would get each sample by `__getitem__`, with no bulk `__getitems__`."""
    subset = torch.utils.data.Subset
    while getattr(type(dataset), "__getitems__", None) is subset.__getitems__:
        if type(dataset).__getitem__ is not subset.__getitem__:
            return False
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


def _read_with_retries(dataset: Any, key: object, failures: list[object]) -> list[object]:
    """Read one sample, with retries. Returns it in a list, which is empty if it was skipped."""
    for tries_left in reversed(range(options.sample_retries + 1)):
        try:
            return [dataset[key]]
        except Exception as error:
            if tries_left:
                continue
            if not options.skip_bad_samples or isinstance(crash.describe(error)[0], TransferError):
                raise
            failures.append(torch._utils.ExceptionWrapper(where="in every sample of the dataset"))
            sample = naming.sample_text(dataset, key)
            text = f"S{sample[1:]} was left out: {one_line(error)}"  # "sample 3", with a capital.
            print(f"mpnb: {text}", file=sys.stderr)
            fix = "mend or remove the sample; %config Mpnb.skip_bad_samples = False raises instead"
            about = type(naming.behind_subsets(dataset, key)[0]).__name__
            journal.finding("sample_skipped", text, fix, about=about, show=False)
    return []


def _note_time(
    slowest: list[tuple[float, str]], seconds: float, dataset: object, key: object
) -> None:
    """Add a sample to `slowest`, which is sorted from the quickest, if it belongs there."""
    if len(slowest) < SLOWEST_KEPT or seconds > slowest[0][0]:
        bisect.insort(slowest, (seconds, naming.sample_text(dataset, key)))
        del slowest[:-SLOWEST_KEPT]


def _read_together(stock: Stock, fetcher: Any, index: object) -> object:
    """Read a whole batch as torch does, for a dataset that has `__getitems__`."""
    __tracebackhide__ = True
    text = naming.sample_text(fetcher.dataset, index)
    if this_worker.kind == "loader":
        this_worker.slot.sample = (b"in " + _key_bytes(index))[:127]
        this_worker.slot.input = encode(text)
    try:
        return stock(fetcher, index)
    except Exception as error:
        _blame(error, text)
        raise


def _blame(error: Exception, text: str) -> None:
    """Record which sample raised `error`.

    A worker's error gets its note later, in the kernel: torch would put it in the message.
    """
    if this_worker.kind == "loader":
        this_worker.slot.input = encode(text)
    else:
        inputs.add_note(error, f"The input was {text}")


def fetch_samples(stock: Stock, fetcher: Any, index: Any) -> object:
    """Read and collate one batch of a map-style dataset, in place of torch's fetcher."""
    __tracebackhide__ = True
    slot = this_worker.slot if this_worker.kind == "loader" else None
    is_tolerant = options.sample_retries or options.skip_bad_samples
    dataset, slowest = fetcher.dataset, timed.slowest
    if slot is None and slowest is None and not is_tolerant:
        return stock(fetcher, index)
    if fetcher.auto_collation and not _reads_one_by_one(dataset):
        if not is_tolerant:
            return _read_together(stock, fetcher, index)
        with log.ignoring(Exception, doing="reading a batch, which is now read sample by sample"):
            return _read_together(stock, fetcher, index)
    # This loop runs for every sample, so it makes as few calls as it can.
    samples, failures, clock = [], list[Any](), time.perf_counter
    is_subset, began = isinstance(dataset, torch.utils.data.Subset), clock()
    for key in index if fetcher.auto_collation else [index]:
        if slot is not None:
            slot.sample = _key_bytes(key)
            slot.input = encode(naming.sample_text(dataset, key)) if is_subset else b""
        try:
            if is_tolerant:
                samples += _read_with_retries(dataset, key, failures)
            else:
                samples.append(dataset[key])
        except Exception as error:
            _blame(error, naming.sample_text(dataset, key))
            raise
        if (now := clock()) - began > _SLOW and slowest is not None:
            _note_time(slowest, now - began, dataset, key)
        began = now
    if failures and not samples:
        return NothingLeft(failures[-1])
    if slot is not None:
        slot.sample = slot.input = b""
    return fetcher.collate_fn(samples if fetcher.auto_collation else samples[0])


def allocate_batch(stock: Stock, like: Any, count: int, *, device: object = None) -> object:
    """Allocate the storage that `default_collate` stacks a batch into, in a worker.

    torch would put every batch in /dev/shm, with a descriptor each. Up to torch 2.10 it would also
    do so for samples on MPS or XPU, and fail.
    """
    is_on_cpu = str(device or "cpu") == "cpu"
    if is_on_cpu and this_worker.kind != "loader":
        return stock(like, count, device=device)
    size = count * like._element_size()
    if is_on_cpu and size >= storages.SMALL:
        storage = storages.new_block(size)
    else:
        storage = torch.UntypedStorage(size, device=device or "cpu")
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=like.dtype, _internal=True)


def wrap_error(
    stock: Stock, wrapper: Any, exc_info: Any = None, *args: object, **kwargs: object
) -> None:
    """Fill torch's `ExceptionWrapper`, adding the cells' names, the input and the error itself."""
    stock(wrapper, exc_info, *args, **kwargs)
    error = (exc_info or sys.exc_info())[1]
    if this_worker.kind == "loader" and error is not None:
        error, wrapper.exc_msg = crash.describe(error)
        wrapper.exc_type, wrapper.error = type(error), error
        wrapper.input = this_worker.slot.input.decode(errors="replace")


def sendable_error(data: object) -> object:
    """Return an `ExceptionWrapper` that can be sent in place of `data`, which could not be.

    Call it while handling the `TransferError` that packing `data` raised.
    """
    if not isinstance(data, torch._utils.ExceptionWrapper):
        data = torch._utils.ExceptionWrapper(where="in a DataLoader worker")
    elif hasattr(data, "error"):
        del data.error
    return data


def raise_from_worker(wrapper: object) -> None:
    """Raise the error in an `ExceptionWrapper`, with a note of the sample that caused it."""
    __tracebackhide__ = True
    try:
        _raise_wrapped(wrapper)
    except Exception as error:
        if text := getattr(wrapper, "input", None):
            inputs.add_note(error, f"The input was {text}")
        raise


def _raise_wrapped(wrapper: Any) -> None:
    """Raise as torch does, unless the error is mpnb's own or torch would change its type.

    torch makes a new error from the message, and a `RuntimeError` if the class does not allow that.
    """
    __tracebackhide__ = True
    error: Any = getattr(wrapper, "error", None)
    if isinstance(error, TransferError):
        raise error
    try:
        wrapper.reraise()
    except Exception as rebuilt:
        if error is None or type(rebuilt) is type(error):
            raise
    raise tracebacks.attach(error, wrapper.exc_msg)


def apply_thread_setting() -> None:
    if options.threads_per_worker:
        torch.set_num_threads(options.threads_per_worker)


def next_nonempty_batch(iterator: Any, next_batch: Callable[[], object]) -> Any:
    """Return the next batch that has any samples.

    If the whole epoch had none, raise the error of the last sample that was skipped.
    """
    __tracebackhide__ = True
    emptied = None
    while True:
        try:
            batch = next_batch()
        except StopIteration:
            if emptied is None or iterator._num_yielded:
                raise
            break
        if type(batch) is not NothingLeft:
            return batch
        emptied = batch
    raise_from_worker(emptied.last_error)


def fetch_watching_generators(stock: Stock, fetcher: Any, index: object) -> object:
    """Fetch a batch, and in a worker notice the random generators that the dataset draws from."""
    __tracebackhide__ = True
    if this_worker.kind != "loader":
        return stock(fetcher, index)
    fetcher._mpnb_batches = batches = getattr(fetcher, "_mpnb_batches", 0) + 1
    if batches == 1:  # After `worker_init_fn`, which is where a generator should be seeded.
        with log.ignoring(Exception, doing="looking for random generators"):
            parts = {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn}
            code = [type(fetcher.dataset), fetcher.collate_fn]
            fetcher._mpnb_draws = Draws(globals_read_by(code) | parts)
    batch = stock(fetcher, index)
    if not batches & (batches - 1):  # The 1st, 2nd, 4th, 8th…
        with log.ignoring(Exception, doing="comparing random generators"):
            fetcher._mpnb_draws.report()
    return batch
