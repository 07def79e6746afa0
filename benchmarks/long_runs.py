"""What a checkpoint adds, how fast it restores, and how soon a background cell starts."""

import statistics
import time

from tests.kernel import Kernel

_REPEATS, _STARTS = 15, 100
_SETUP = """
import contextlib, multiprocessing, time, tracemalloc
from pathlib import Path
import mpnb

def nothing(n):
    return n

def ten_milliseconds(n):
    end = time.perf_counter() + 0.01
    while time.perf_counter() < end:
        pass
    return n

def sweep(function, count, file=None):
    began = time.perf_counter()
    block = mpnb.checkpoint(file) if file else contextlib.nullcontext()
    with block, multiprocessing.Pool(2) as pool:
        results = pool.map(function, range(count))
    seconds = time.perf_counter() - began
    assert results == list(range(count))
    return seconds

def saving(function, count):
    Path("new").unlink(missing_ok=True)
    return sweep(function, count, "new")

def peak_bytes(*arguments):
    tracemalloc.start()
    sweep(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
"""
_BACKGROUND = "%%background\nstarted = time.time()"
# Both cells bring the code that their worker runs.
_POOL = """
def now():
    return time.time()
with multiprocessing.Pool(1) as pool:
    started = pool.apply(now)
"""


def _medians(*measures, repeats=_REPEATS):
    """Take the measures in turns, and in the opposite order every other round."""
    figures = {measure: [] for measure in measures}
    for number in range(repeats):
        for measure in measures[:: -1 if number % 2 else 1]:
            figures[measure].append(measure())
    return list(map(statistics.median, figures.values()))


def _start(kernel, cell):
    """The seconds from sending a cell until its worker runs the first line."""
    kernel.wait_until_warm()
    time.sleep(0.2)
    began = time.time()
    kernel.run(cell)
    time.sleep(0.2)  # Or the next cell would compete with a worker that is starting.
    kernel.run("%mpnb wait")
    return kernel.value("started") - began


def measure():
    """Return rows for `report_ratios`."""
    with Kernel() as kernel:
        kernel.run(_SETUP)
        kernel.run("sweep(nothing, 10**5, 'small'), sweep(nothing, 10**6, 'large')")

        def of(*expressions):
            return _medians(*(lambda text=text: kernel.value(text) for text in expressions))

        added = of("saving(ten_milliseconds, 400)", "sweep(ten_milliseconds, 400)")
        small, plain, large = of(
            "sweep(nothing, 10**5, 'small')",
            "sweep(nothing, 10**5)",
            "sweep(nothing, 10**6, 'large')",
        )
        memory = kernel.value(
            "peak_bytes(nothing, 10**6, 'large'), peak_bytes(nothing, 10**5, 'small')"
        )
        rows = [
            ("Saving 400 items of 10 ms", "no checkpoint", *added, 1.05),
            ("Restoring 100,000 small items", "a map that does nothing", small, plain, 3),
            ("Restoring 1,000,000", "100,000", large, small, 15),
            ("Restoring 1,000,000, memory", "100,000", *memory, 15, "memory"),
        ]
        for path, setting in ("default", "True"), ("spares", '"spares"'):
            kernel.run(f"%config Mpnb.warm_start = {setting}")
            starts = _medians(
                lambda: _start(kernel, _BACKGROUND), lambda: _start(kernel, _POOL), repeats=_STARTS
            )
            rows.append((f"Starting a background cell, {path}", "a new pool of one", *starts, 1))
    return rows
