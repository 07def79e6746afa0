"""What mpnb costs for things that no worker uses: imports, and a module's data."""

import statistics

from tests.kernel import Kernel

_ARRAY = "import numpy\nTABLE = numpy.ones(125_000_000)\n"
_RECORDS = """
class Record:
    def __init__(self, number):
        self.number, self.text = number, f"text {number}"
RECORDS = []
def load():
    RECORDS.extend(map(Record, range(1_000_000)))
"""
_LIBRARIES = ["torch", "pandas", "sklearn.linear_model", "matplotlib.pyplot"]
_IMPORTS = """
import gc, time, psutil
gc.collect()  # Both sides then start at the same point in the collector's cycle.
began = time.perf_counter()
{imports}
spent = time.perf_counter() - began, psutil.Process().memory_info().rss
"""
_CALLS = """
import statistics, time, corpus
from joblib import Parallel, delayed

def call():
    began = time.perf_counter()
    assert Parallel(n_jobs=2)(delayed(abs)(-n) for n in range(8)) == list(range(8))
    return time.perf_counter() - began

def median_call():
    return statistics.median(call() for _ in range(31))
"""


def _import_cost(imports, load):
    with Kernel(load=load) as kernel:
        (kernel.folder / "table.py").write_text(_ARRAY)
        kernel.run("%config Mpnb.warm_start = False" if load else "pass")
        kernel.run(_IMPORTS.format(imports=imports))
        return kernel.value("spent")


def _imports(title, modules, repeats, *, between="\n", most=1.1):
    """Medians of kernels that take turns, since the machine's speed drifts."""
    imports = between.join(f"import {module}" for module in modules)
    pairs = [[_import_cost(imports, load) for load in (True, False)] for _ in range(repeats)]
    ours, stock = (
        [statistics.median(figures) for figures in zip(*side, strict=True)]
        for side in zip(*pairs, strict=True)
    )
    yield f"{title}: time", "no mpnb", ours[0], stock[0], most
    yield f"{title}: the kernel's memory", "no mpnb", ours[1], stock[1], 1.05, "memory"


def _joblib_call():
    with Kernel() as kernel:
        (kernel.folder / "corpus.py").write_text(_RECORDS)
        kernel.run(_CALLS)
        before = kernel.value("median_call()")
        kernel.run("corpus.load()")
        after = kernel.value("median_call()")
    return "A small joblib call beside a million unused records", "none", after, before, 1.25


def measure(repeats=15):
    """Rows of a title, a peer, mpnb's figure, the peer's, and the most that their ratio may be."""
    yield from _imports("Importing torch, pandas, scikit-learn and matplotlib", _LIBRARIES, repeats)
    yield from _imports(
        "The same, after a module with a 1 GB array", ["table", *_LIBRARIES], repeats
    )
    yield from _imports(
        "The same four, with code between them", _LIBRARIES, repeats, between="\nint()\n", most=None
    )
    yield _joblib_call()
