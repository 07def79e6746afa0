"""`%mpnb tune`: times a loader with several numbers of workers, from the kernel.

Its dataset and its sampler run only in other processes, so nothing in the notebook changes. Even
the trial with `num_workers=0` runs in a worker.
"""

from __future__ import annotations

import itertools
import math
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from mpnb.base.errors import one_line
from mpnb.fallback import switch
from mpnb.pytorch import fetching
from mpnb.pytorch.metering import UNMETERED
from mpnb.pytorch.persistence import parts_of
from mpnb.system import machine
from mpnb.workers import crash, seeds

_SECONDS, _BATCHES = 2.0, 200  # A trial ends at whichever comes first.
_MOST_WORKERS = 16
_CLOSE = 1.1  # A simpler setting wins unless it takes this many times as long.

# The loader's options and its sampler. It is filled only in the worker that loads alone.
_parts: list[Any] = []


class _Trial(NamedTuple):
    workers: int
    first: float  # Seconds until the first batch.
    each: float  # And for each later one.

    def epoch(self, batches: int, *, is_persistent: bool = False) -> float:
        """Estimate the seconds that an epoch of so many batches would take."""
        at_once = max(1, self.workers)
        turn = self.each * at_once
        first = min(self.first, turn) if is_persistent else self.first
        return first + turn * (math.ceil(batches / at_once) - 1)


def _time(options: dict[str, object], indices: list[object], workers: int) -> _Trial:
    """Time a new loader with this many workers, over `indices` repeated as needed."""
    at_once = max(1, workers)
    indices = list(itertools.islice(itertools.cycle(indices), _BATCHES + 2 * at_once))
    order: dict[str, object] = {"sampler": indices, "batch_size": None}
    options = dict(options)
    if options.pop("is_batched"):
        order = {"batch_sampler": indices}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(**options, **order, num_workers=workers, generator=torch.Generator())
        setattr(loader, UNMETERED, True)
        began = time.perf_counter()
        batches = iter(loader)
    arrivals: list[float] = []
    try:
        for _ in batches:
            arrivals.append(time.perf_counter())
            # Whole turns of all the workers, from when the last of them has started.
            turns, rest = divmod(len(arrivals), at_once)
            if not rest and turns > 2 and arrivals[-1] - arrivals[at_once - 1] > _SECONDS:
                break
    finally:
        if abort := getattr(batches, "_abort", None):
            abort("it has been timed")
    timed = arrivals[min(at_once, len(arrivals)) - 1 :]
    if len(timed) < 2:
        raise RuntimeError("too few of its batches could be loaded")
    return _Trial(workers, timed[0] - began, (timed[-1] - timed[0]) / (len(timed) - 1))


def _hold(options: dict[str, object], sampler: object) -> None:
    """Keep the loader's parts in the worker, as its initializer."""
    _parts[:] = options, sampler


def load_without_workers(trials: int) -> tuple[_Trial | None, list[object]]:
    """Run the trial with `num_workers=0`, in a worker, and draw the indices for all the trials.

    Each trial gets its own, so that none finds the same files in a cache.
    """
    options, sampler = _parts
    fetching.timed.slowest = []  # So that samples are read one by one, and a bad one is named.
    indices = list(itertools.islice(sampler, trials * _BATCHES))
    return _time(options, indices, 0) if indices else None, indices


def _trials(loader: DataLoader[object], counts: list[int]) -> list[_Trial]:
    """Time the loader without workers, and then with each of `counts`."""
    options = parts_of(loader)
    options["is_batched"] = loader.batch_sampler is not None
    context, given = loader.multiprocessing_context, (options, loader._index_sampler)
    with ProcessPoolExecutor(1, context, _hold, given) as executor:
        alone, indices = executor.submit(load_without_workers, len(counts) + 1).result()
    if alone is None:
        raise RuntimeError("it has no batches")
    options |= {"multiprocessing_context": context, "pin_memory": loader.pin_memory}
    step = len(indices) // (len(counts) + 1)
    return [
        alone,
        *(_time(options, indices[n * step :], count) for n, count in enumerate(counts, 1)),
    ]


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _report(loader: DataLoader[object], name: str, trials: list[_Trial]) -> str:
    """Lay the trials out as a table, and recommend a setting."""
    try:
        batches, span = len(loader), "an epoch"
    except TypeError:
        batches, span = 1000, "1000 batches"
    rows = [["num_workers", "first batch", "batches/s", span, "with persistent_workers", ""]]
    settings = []
    for trial in trials:
        fresh, persistent = trial.epoch(batches), trial.epoch(batches, is_persistent=True)
        settings.append((False, trial.workers, fresh))
        if trial.workers:
            settings.append((True, trial.workers, persistent))
        rate = f"{1 / max(trial.each, 1e-9):,.1f}"
        now = "(now)" if trial.workers == loader.num_workers else ""
        kept = _seconds(persistent) if trial.workers else ""
        rows.append([str(trial.workers), _seconds(trial.first), rate, _seconds(fresh), kept, now])
    least = min(seconds for *_, seconds in settings)
    # Of those close to the quickest, take the simplest: not persistent, then the fewest workers.
    is_persistent, workers, _ = min(s for s in settings if s[2] <= _CLOSE * least + 0.05)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)
    best = f"num_workers={workers}"
    if is_persistent:
        best += ", persistent_workers=True"
    return (
        f"{table}\n\nTimes for {span} are estimates, for a loop that does nothing else.\n"
        f"Best: {name} = DataLoader(..., {best})"
    )


def _in_brief(error: Exception) -> str:
    """Name a trial's error, and the sample that raised it."""
    text = str(error.args[0]) if error.args else ""
    # torch puts a worker's whole traceback in the message.
    last_line = text.strip().splitlines()[-1] if text.startswith("Caught ") else one_line(error)
    notes = getattr(error, "__notes__", ())
    samples = [note for note in notes if note.startswith("The input was sample")]
    return "\n".join([last_line, *samples[:1]])


def tune(loader: object, name: str) -> None:
    """Time a loader and print the report. `name` is what the user typed for it."""
    if not isinstance(loader, DataLoader):
        raise TypeError(f"%mpnb tune takes a DataLoader, and {name} is a {type(loader).__name__}.")
    if isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            f"{name} has an iterable dataset, which every worker reads anew. "
            "Another num_workers could give other samples, so its times cannot be compared."
        )
    if switch.is_on():
        raise ValueError("%mpnb tune needs workers. Run %mpnb single off first.")
    cores = machine.cores()
    tried = {min(count, _MOST_WORKERS) for count in (2, 4, cores // 2 or 1, cores)}
    counts = sorted((tried | {loader.num_workers}) - {0})
    print(f"Timing {name} with {', '.join(map(str, [0, *counts]))} workers...", flush=True)
    try:
        with seeds.keeping_counts():
            trials = _trials(loader, counts)
    except Exception as error:
        crash.last_failure.clear()  # It was a trial's, which `%mpnb debug` cannot run again.
        raise ValueError(f"{name} could not be timed: {_in_brief(error)}") from None
    print(_report(loader, name, trials))
