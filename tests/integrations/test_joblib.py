import pytest

from tests.integrations.notebook import needs, notebook, workers

pytestmark = needs("joblib")

CELL = """
import os
import numpy as np
from joblib import Parallel, delayed

OFFSET, table = 1, np.arange(300_000.0)

class Sum:
    def __init__(self, value):
        self.value, self.pid = value, os.getpid()

def total(values, n):
    return Sum(float(values[:n].sum()) + OFFSET)
"""


@pytest.mark.parametrize(("backend", "monitored"), [("loky", 0), ("multiprocessing", 2)])
def test_backend(backend, monitored):
    with notebook(CELL) as kernel:
        kernel.run(f"sums = Parallel(2, {backend!r})(delayed(total)(table, n) for n in range(5))")
        assert kernel.value("[s.value for s in sums]") == [1, 1, 2, 4, 7]
        assert kernel.value("all(type(s) is Sum and s.pid != os.getpid() for s in sums)")
        assert len(workers(kernel)) == monitored
        cell = kernel.fail(f"Parallel(2, {backend!r})(delayed(lambda n: 1 / n)(n) for n in (1, 0))")
        assert cell.error.startswith("ZeroDivisionError")
