"""What unchanged data costs each later worker, and what mpnb costs a notebook that forks.

`python -m benchmarks.data [NAME ...]` runs these alone.
"""

import statistics
import sys
from dataclasses import dataclass

from benchmarks.workloads import WORKLOADS
from tests.kernel import METHODS, Kernel

_CLOCKS = """
import multiprocessing as mp, pickle, time

def cpu_seconds():
    import resource
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

def timed(clock):
    began = clock()
    result = step()
    return clock() - began, result
"""
_NEW_POOL = """
def step():
    with mp.Pool(2) as pool:
        return sum(pool.map(task, range(8), chunksize=1))
"""
_ROUND_TRIP = "step = lambda: pickle.loads(pickle.dumps(table)) and None"


@dataclass(frozen=True)
class Case:
    title: str
    code: str  # Defines `step`.
    expected: object
    most: float | None = None  # The goal, as a ratio to the peer.
    most_round_trips: float | None = None  # Or to pickling `table` and unpickling it.


UNCHANGED = {
    "paths": Case(
        "An epoch whose dataset holds a million paths",
        WORKLOADS["paths"].definitions + WORKLOADS["paths"].setup,
        WORKLOADS["paths"].expected,
        most=2.5,
    ),
    "dict": Case(
        "A later Pool that reads a dict of a million entries",
        "table = {f'key{n}': n for n in range(1_000_000)}\n"
        "def task(n):\n    return table[f'key{n * 1000}']" + _NEW_POOL,
        28_000,
        most_round_trips=1,
    ),
    "records": Case(
        "A later Pool that reads a list of 300,000 dicts",
        "table = [{'id': n, 'name': f'n{n}', 'score': n / 2} for n in range(300_000)]\n"
        "def task(n):\n    return table[n * 1000]['id']" + _NEW_POOL,
        28_000,
        most_round_trips=1,
    ),
}

_POINT = """
import dataclasses
@dataclasses.dataclass
class Point:
    number: int
    name: str
    score: float
"""
_QUEUE = """
def produce(items):
    for n in range(10_000):
        items.put({item})
def step():
    items = mp.Queue()
    process = mp.Process(target=produce, args=(items,))
    process.start()
    total = sum({number} for _ in range(10_000))
    process.join()
    return total
"""
_MAP = """
def step():
    pool = mp.Pool(2)
    results = pool.map(task, {items})
    pool.close()
    pool.join()
    return {total}
"""
UNDER_FORK = {
    "results": Case(
        "100,000 dataclass results, in chunks",
        _POINT
        + "def task(n):\n    return Point(n, 'name', n / 2)"
        + _MAP.format(items="range(100_000)", total="sum(point.number for point in results)"),
        4_999_950_000,
        most=1.25,
    ),
    "result": Case(
        "5,000 dataclass results, one to a task",
        _POINT
        + "def task(n):\n    return Point(n, 'name', n / 2)"
        + _MAP.format(items="range(5000), 1", total="sum(point.number for point in results)"),
        12_497_500,
        most=1.25,
    ),
    "starts": Case(
        "30 starts of a Process",
        "def step():\n"
        "    processes = [mp.Process(target=abs, args=(n,)) for n in range(30)]\n"
        "    return [p.start() or p.join() or p.exitcode for p in processes].count(0)",
        30,
        most=1.25,
    ),
    "small_arrays": Case(
        "20,000 arguments that are arrays of 100 numbers",
        "import numpy as np\narrays = [np.full(100, n) for n in range(20_000)]\n"
        "def task(array):\n    return int(array[0])"
        + _MAP.format(items="arrays", total="sum(results)"),
        199_990_000,
        most=1.25,
    ),
    "rows": Case(
        "20,000 arguments that are rows of a matrix",
        "import numpy as np\nmatrix = np.arange(20_000).repeat(100).reshape(-1, 100)\n"
        "def task(row):\n    return int(row[0])"
        + _MAP.format(items="matrix", total="sum(results)"),
        199_990_000,
        most=1.25,
    ),
    "large_arrays": Case(
        "100 arguments that are arrays of 2 MB",
        "import numpy as np\narrays = [np.full(250_000, n) for n in range(100)]\n"
        "def task(array):\n    return int(array[0])"
        + _MAP.format(items="arrays, 1", total="sum(results)"),
        4950,
        most=1.25,
    ),
    "items": Case(
        "10,000 tuples through a Queue",
        _QUEUE.format(item="(n, 'name')", number="items.get()[0]"),
        49_995_000,
        most=1.25,
    ),
    "instances": Case(
        "10,000 dataclasses through a Queue",
        _POINT + _QUEUE.format(item="Point(n, 'name', n / 2)", number="items.get().number"),
        49_995_000,
        most=1.25,
    ),
    "inherited": Case(
        "A Pool that inherits 200,000 instances",
        _POINT + "table = [Point(n, 'name', n / 2) for n in range(200_000)]\n"
        "def task(n):\n    return table[n * 1000].number" + _NEW_POOL,
        28_000,
    ),
}


def _seconds(kernel, case, clock):
    seconds, result = kernel.value(f"timed({clock})")
    assert result == case.expected, f"{case.title} gave {result}"
    return seconds


def _median(kernel, case, repeats):
    """The first step, which packs the data, is left out."""
    times = [_seconds(kernel, case, "time.perf_counter") for _ in range(repeats + 1)]
    return statistics.median(times[1:])


def _unchanged(case, repeats):
    peers = {}
    with Kernel(METHODS[-1], load=False, tidy=False) as kernel:
        kernel.run(_CLOCKS + case.code)
        if "fork" in METHODS:
            peers["fork"] = _median(kernel, case, repeats), case.most
        if case.most_round_trips:
            kernel.run(_ROUND_TRIP)
            seconds = _median(kernel, Case("pickle", "", None), 3)
            peers["a pickle round trip"] = seconds, case.most_round_trips
    for warm_start in ["template", "spares"] if sys.platform == "linux" else ["spares"]:
        with Kernel() as kernel:
            kernel.run(f"%config Mpnb.warm_start = {warm_start == 'template' or 'spares'!r}")
            kernel.run(_CLOCKS + case.code)
            kernel.wait_until_warm()
            ours = _median(kernel, case, repeats)
        for peer, (theirs, most) in peers.items():
            yield f"{case.title}, {warm_start}", peer, ours, theirs, most


def _under_fork(case, repeats):
    """The CPU time of the kernel and its workers: medians of steps taken in turns."""
    with Kernel("fork", load=False, tidy=False) as stock, Kernel("fork") as loaded:
        for kernel in stock, loaded:
            kernel.run(_CLOCKS + case.code)
        times = [
            [_seconds(k, case, "cpu_seconds") for k in (loaded, stock)] for _ in range(repeats)
        ]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    yield f"{case.title}, under fork", "CPU time without mpnb", ours, theirs, case.most


def measure(names=(*UNCHANGED, *UNDER_FORK), repeats=15):
    """Rows of a title, a peer, mpnb's seconds, the peer's, and the most that their ratio may be."""
    for name in names:
        if name in UNCHANGED:
            yield from _unchanged(UNCHANGED[name], repeats)
        elif "fork" in METHODS:
            yield from _under_fork(UNDER_FORK[name], repeats)


if __name__ == "__main__":
    for title, peer, ours, theirs, _ in measure(sys.argv[1:]) if sys.argv[1:] else measure():
        print(f"{title}: {ours * 1000:.0f} ms, {ours / theirs:.2f} times {peer}", flush=True)
