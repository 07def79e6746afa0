"""Signal handlers, an estimator, a manager as a global, and functions made by magics and exec."""

# %%
import asyncio
import contextlib
import multiprocessing as mp
import signal
import sys
from pathlib import Path

from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.pipeline import make_pipeline

SHIFT = 2
Path("script.py").write_text("K = 5\ndef from_script():\n    return K\n")
exec("def from_exec(): return SHIFT")
signal.signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGALRM, lambda *_: caught.append(1))
caught = []


class Shift(TransformerMixin, BaseEstimator):
    def fit(self, rows, labels=None, weights=None):
        self.fitted_ = True
        return self

    def transform(self, rows):
        return [[row[0] + SHIFT] for row in rows]


@contextlib.contextmanager
def tens():
    yield 10


async def later():
    return SHIFT


# %%
# %run script.py

# %%
# %%time
def timed():
    return SHIFT


# %%
def look():
    signal.raise_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGALRM)
    with tens() as ten:
        return (
            clone(pipeline).fit_transform([[1]]), from_script(), from_exec(), timed(), ten,
            asyncio.run(later()), caught, list(manager.list([1])),
        )


pipeline = make_pipeline(Shift())
with mp.Manager() as manager, mp.Pool(1) as pool:
    assert pool.apply(look) == ([[3]], 5, 2, 2, 10, 2, [1], [1])
