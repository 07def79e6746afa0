"""What mpnb costs a notebook that is not starting workers, and how soon it notices a death."""

import statistics
import time

from tests.kernel import Kernel, running, wait_until

_TIMERS = '''
import multiprocessing, statistics, time

def cost_of_a_cell():
    cell = """
rows = [{"id": n, "score": n * 0.5} for n in range(3)]
best = max(rows, key=lambda row: row["score"])
if best["score"] > 0:
    label = f"{best['id']}: {best['score']:.1f}"
"""
    times = []
    for _ in range(300):
        began = time.perf_counter()
        get_ipython().run_cell(cell)
        times.append(time.perf_counter() - began)
    return statistics.median(times)

STEP = 1
def task(n):
    return n + STEP

def cost_of_a_submit():
    times = []
    with multiprocessing.Pool(1) as pool:
        for n in range(500):
            began = time.perf_counter()
            pending = pool.apply_async(task, (n,))
            times.append(time.perf_counter() - began)
            assert pending.get() == n + 1
    return statistics.median(times)

def fill_the_notebook():
    for n in range(2000):
        names = ", ".join(f"v{n}_{i}" for i in range(5))
        get_ipython().run_cell(f"{names} = [{n}], 'text', {n}.5, {{}}, {n}", store_history=True)
'''


def _load_seconds():
    with Kernel(load=False) as kernel:
        kernel.run("""
            import time
            began = time.perf_counter()
            %load_ext mpnb
            spent = time.perf_counter() - began
        """)
        return kernel.value("spent")


_DEATHS = """
import multiprocessing, os, time
from pathlib import Path
import mpnb

def die(*_):
    Path("died").write_text(repr(time.time()))
    os._exit(1)

class DiesOnArrival:
    def __reduce__(self):
        return die, ()

class DiesOnLeaving:
    __reduce__ = die

def delay(initializer, *call):
    with multiprocessing.Pool(1, initializer) as pool:
        try:
            pool.apply(*call)
        except mpnb.WorkerCrash:
            return time.time() - float(Path("died").read_text())

ways = (die, int), (None, id, (DiesOnArrival(),)), (None, die), (None, DiesOnLeaving)
slowest = max(delay(*way) for way in ways)
pool = multiprocessing.Pool(2)
pool.map(abs, range(9))
"""


def _reactions():
    with Kernel() as kernel:
        kernel.run(_DEATHS)
        slowest, processes = kernel.value("slowest"), kernel.descendants()
        began = time.perf_counter()
        kernel.process.kill()
        wait_until(lambda: not any(map(running, processes)))
        return {
            "From a worker's death to its error, at the slowest": slowest,
            "From killing the kernel until no process of it is left": time.perf_counter() - began,
        }


def measure():
    """Seconds, by label."""
    figures = {"%load_ext mpnb": statistics.median(_load_seconds() for _ in range(40))}
    with Kernel(load=False) as stock, Kernel() as loaded:
        for kernel in stock, loaded:
            kernel.run(_TIMERS)
        loaded.run("%config Mpnb.warm_start = False")
        for size in "a new notebook", "2,000 cells and 10,000 variables":
            added = [
                loaded.value("cost_of_a_cell()") - stock.value("cost_of_a_cell()") for _ in range(3)
            ]
            figures[f"Added to a cell, in {size}"] = statistics.median(added)
            figures[f"One submit, in {size}"] = loaded.value("cost_of_a_submit()")
            if size == "a new notebook":
                for kernel in stock, loaded:
                    kernel.run("fill_the_notebook()")
    return figures | _reactions()
