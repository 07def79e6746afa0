"""joblib's default backend. The same code runs on loky without mpnb, and on mpnb with it."""

from benchmarks.workloads import Workload

TOOLS = ("loky", "mpnb")

_TASK = """
from joblib import Parallel, delayed
def task(n):
    return n + 1
def call(count):
    return sum(Parallel(n_jobs=2)(delayed(task)(n) for n in range(count)))
"""
_ARGUMENT = """
import numpy as np
from joblib import Parallel, delayed
table = np.arange(32_000_000)
def task(values, n):
    return int(values[n * 1_000_000])
step = lambda: sum(Parallel(n_jobs=2)(delayed(task)(table, n) for n in range(8)))
"""
_SEARCH = """
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
X, y = load_digits(return_X_y=True)
grid = {"C": [0.1, 1, 10], "gamma": [1e-4, 1e-3]}
search = GridSearchCV(SVC(), grid, cv=3, n_jobs=2, refit=False)
step = lambda: search.fit(X, y).best_params_
"""

WORKLOADS = {
    "joblib": Workload("A joblib call of 8 tasks", TOOLS, _TASK, "step = lambda: call(8)", 36),
    "joblib-tiny": Workload(
        "A joblib call of 10,000 tiny tasks",
        TOOLS,
        _TASK,
        "call(8)\nstep = lambda: call(10_000)",
        50_005_000,
    ),
    "joblib-argument": Workload(
        "A joblib call with a 256 MB argument", TOOLS, _ARGUMENT, "", 28_000_000
    ),
    "joblib-search": Workload(
        "A grid search of 18 fits", TOOLS, _SEARCH, "", {"C": 10, "gamma": 1e-3}
    ),
}

GOALS = [
    ("joblib", "mpnb", "first", "loky", 1),
    ("joblib", "mpnb", "median", "loky", 1),
    ("joblib-tiny", "mpnb", "median", "loky", 1),
    ("joblib-argument", "mpnb", "median", "loky", 1),
    ("joblib-search", "mpnb", "first", "loky", 1),
    ("joblib-search", "mpnb", "median", "loky", 1),
]
