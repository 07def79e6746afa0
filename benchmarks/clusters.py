"""`mpnb.cluster` against code that is written for Dask, on one cluster of two machines."""

import statistics

import psutil

from tests.clusters.dask_cluster import DaskCluster

_REPEATS = 3
_SETUP = """
import numpy as np

def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result

def in_new_block(function):
    with mpnb.cluster(client), mp.Pool() as pool:
        return function(pool)

def double(n):
    return 2 * n

def tiny(pool):
    return sum(pool.map(double, range(10_000), chunksize=1))

def tiny_by_hand():
    return sum(client.gather(client.map(double, range(10_000), pure=False)))

def read(n):
    return float(table[n::32].sum())

def read_by_hand(n, given):
    return float(given[n::32].sum())

def large(pool):
    return pool.map(read, range(32))

def large_by_hand():
    scattered = client.scatter(table, broadcast=True, hash=False)
    return client.gather(client.map(read_by_hand, range(32), given=scattered, pure=False))

def search(pool=None):
    forest = RandomForestClassifier(50, random_state=0)
    grid = {"max_depth": [4, 8, 16], "max_features": [2, 4]}
    return float(GridSearchCV(forest, grid, cv=3, n_jobs=-1, refit=False).fit(X, y).best_score_)

def search_by_hand():
    with joblib.parallel_config(backend="dask"):
        return search()

def search_in_new_block():
    with mpnb.cluster(client):
        return search()

def one_by_one():
    return [pool.apply(double, [n]) for n in range(200)]

def one_by_one_by_hand():
    return [client.submit(double, n, pure=False).result() for n in range(200)]
"""
_BEFORE = {
    "large": "table = np.ones(32_000_000)",  # So that neither side can use what it sent before.
    # This also starts joblib's one set of workers, which the step with a new block has replaced.
    "search": """
        import joblib
        from sklearn.datasets import make_classification
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.model_selection import GridSearchCV
        X, y = make_classification(2000, 20, random_state=0)
        joblib.Parallel(-1)(joblib.delayed(time.sleep)(0.5) for _ in range(4))
    """,
}


def _medians(kernel, *calls, before="pass"):
    """Time these calls in turns, after one round that warms them up, and check that they agree."""
    rounds = []
    for _ in range(_REPEATS + 1):
        steps = [kernel.run(before) and kernel.value(f"timed({call})") for call in calls]
        assert len({repr(result) for _, result in steps}) == 1, steps
        rounds.append([seconds for seconds, _ in steps])
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def _cpu_seconds(processes, kernel, code):
    before = [sum(process.cpu_times()[:2]) for process in processes]
    kernel.run(code)
    return [sum(p.cpu_times()[:2]) - then for p, then in zip(processes, before, strict=True)]


def _cpu_rows(cluster, kernel):
    """What the two processes that all work passes through spend on it."""
    processes = [psutil.Process(pid) for pid in (kernel.process.pid, cluster.scheduler.pid)]
    for work, ours, theirs in (
        ("10,000 tiny tasks", "tiny(pool)", "tiny_by_hand()"),
        ("200 tasks, one by one", "one_by_one()", "one_by_one_by_hand()"),
        (
            "20 tasks of 1 s",
            "pool.map(time.sleep, [1] * 20, 1)",
            "client.gather(client.map(time.sleep, [1] * 20, pure=False))",
        ),
    ):
        both = [_cpu_seconds(processes, kernel, code) for code in (ours, theirs)]
        for who, *seconds in zip(("kernel", "scheduler"), *both, strict=True):
            yield f"The {who}'s CPU for {work}", "Dask alone", *seconds, None


def measure():
    """Return rows for `report_ratios`. Dask's own workers are always started already."""
    rows = []
    with DaskCluster() as cluster, cluster.notebook() as kernel:
        kernel.run("%config Mpnb.warm_start = False")  # No local worker is needed.
        kernel.run(_SETUP)
        kernel.run("block = mpnb.cluster(client); block.__enter__(); pool = mp.Pool()")
        for title, name, peer, goal in (
            ("10,000 tiny tasks", "tiny", "client.map", 0.5),
            ("A map that reads a 256 MB global", "large", "scatter", 1.25),
            ("A grid search of 18 fits", "search", "joblib's Dask backend", 1.1),
        ):
            cold = "search_in_new_block" if name == "search" else f"in_new_block, {name}"
            calls = f"{name}, pool", cold, f"{name}_by_hand"
            living, new, theirs = _medians(kernel, *calls, before=_BEFORE.get(name, "pass"))
            rows.append((f"{title}, living workers", peer, living, theirs, goal))
            rows.append((f"{title}, with a new block", peer, new, theirs, goal))
        serial = _medians(kernel, "one_by_one", "one_by_one_by_hand")
        rows.append(("200 tasks, one by one", "client.submit", *serial, None))
        return [*rows, *_cpu_rows(cluster, kernel)]
