"""The line of progress in a cell, the time left, and joblib's totals."""

import types

import pytest

from mpnb.monitor import time_left
from mpnb.pools.in_kernel.progress import Progress
from tests import front_end

# Its items wait for a file, which the test makes once it has seen what it wants.
GATED = """
def gated(n):
    until(Path("go").exists)
    return 1 / n
"""
CALLS = {
    "map": "mp.Pool(2).map(gated, [1, 2, 3], 1)",
    "imap": "list(mp.Pool(2).imap(gated, [1, 2, 3]))",
    "futures": "e = Executor(2); [f.result() for f in [e.submit(gated, n) for n in (1, 2, 3)]]",
    "joblib": "from joblib import *; Parallel(2)(delayed(gated)(n) for n in (1, 2, 3))",
    "generator": "from joblib import *; list(Parallel(2, return_as='generator')(delayed(gated)(n) for n in (1, 2, 3)))",
}


def open_gate_once_shown(kernel, code):
    cell = kernel.start(code)
    front_end.wait_until(lambda: kernel.read(0.01) and cell.progress, 100)
    (kernel.folder / "go").touch()
    kernel.finish(cell)
    (kernel.folder / "go").unlink()
    return cell


@pytest.mark.parametrize("call", CALLS)
def test_a_cell_that_waits_shows_a_line_and_keeps_its_last_state(shared, call):
    pytest.importorskip("joblib")
    shared.run(GATED)
    cell = open_gate_once_shown(shared, CALLS[call] + ";")
    assert cell.progress[0].startswith("gated") and " 0" in cell.progress[0]
    assert "3 / 3, took" in cell.progress[-1] and not cell.error


def test_the_line_counts_failures(shared):
    shared.run(GATED)
    cell = open_gate_once_shown(shared, "mp.Pool(2).map(gated, [1, 0, 3], 1)")
    assert "2 / 3, 1 failed" in cell.progress[-1]


@pytest.mark.parametrize(
    "first",
    ["%%capture", "%mpnb", "from tqdm import tqdm; bar = tqdm()", "%config Mpnb.progress = False"],
)
def test_the_line_stays_out_of_a_cell_that_has_no_room_for_it(kernel, first):
    cell = kernel.run(f"{first}\nmp.Pool(1).map(time.sleep, [2.6]);")
    assert not cell.progress


def job_with_items_of(*seconds):
    job = Progress("f")
    strip = job.strip(types.SimpleNamespace(id=1, name="worker"))
    for each in seconds:
        strip.add(0, each, "f()")
    return job


@pytest.mark.parametrize(
    ("left", "ages", "expected"),
    [
        (4, [0, 0, 0, 0], 15),
        (4, [14, 13, 14, 14], 2),
        (5, [14, 10, 5, 5], 16),
        (3, [5], 40),  # One at a time, as in the kernel.
        (1, [100], None),  # It may never end.
        (4, [100, 5], 40),  # The other worker does the rest.
    ],
)
def test_time_left_counts_the_running_items(left, ages, expected):
    assert time_left.estimate(job_with_items_of(15, 15), left, ages, rate=1) == expected


def test_time_left_does_not_jump_while_the_last_results_are_on_their_way():
    job = job_with_items_of(15, 15)
    assert time_left.estimate(job, 2, [14, 14], rate=0.1) == 1
    assert time_left.estimate(job, 2, [], rate=0.1) <= 1


TOTALS = {
    "np.arange(30)": 30,
    "enumerate(range(30))": 30,
    "zip(range(30), 'x' * 40)": 30,
    "tqdm(range(30), disable=None)": 30,
    "tqdm(iter(range(30)), total=30)": 30,
    "itertools.product(range(5), 'abcdef')": 30,
    "range(10) for _ in SIZES": 30,
    "range(10) for _ in range(len(SIZES))": 30,
    "range(10) for _ in range(x)": None,
    "range(30) if x % 2": None,
    "numbers()": None,
}


def test_joblib_knows_its_total_without_running_the_generator(kernel):
    pytest.importorskip("joblib")
    kernel.run("""
        import itertools, numpy as np
        from joblib import Parallel, delayed
        from tqdm import tqdm
        SIZES, drawn = [1, 2, 3], []
        def numbers():
            for n in range(30):
                drawn.append(n)
                yield n
        def total_of(items):
            results = Parallel(2, batch_size=1, return_as="generator")(items)
            total = mpnb.status()["jobs"][-1]["total"]
            assert len(drawn) < 30
            Path("go").touch(), list(results), Path("go").unlink(), drawn.clear()
            return total
        wait = delayed(lambda x: until(Path("go").exists))
    """)
    found = {loop: kernel.value(f"total_of(wait(x) for x in {loop})") for loop in TOTALS}
    assert found == TOTALS


def test_scikit_learns_searches_know_their_totals(kernel):
    pytest.importorskip("sklearn")
    kernel.run("""
        from sklearn.dummy import DummyRegressor
        from sklearn.model_selection import GridSearchCV, cross_val_score
        class Slow(DummyRegressor):
            def fit(self, X, y):
                until(Path("go").exists)
                return super().fit(X, y)
        def total_of(work):
            before = len(mpnb.status()["jobs"])
            thread = threading.Thread(target=work)
            thread.start()
            total = until(lambda: mpnb.status()["jobs"][before:])[0]["total"]
            Path("go").touch(), thread.join(), Path("go").unlink()
            return total
        X, y = [[n] for n in range(40)], list(range(40))
        search = GridSearchCV(Slow(), {"strategy": ["mean", "median"]}, cv=10, n_jobs=2)
    """)
    assert kernel.value("total_of(lambda: search.fit(X, y))") == 20
    assert kernel.value("total_of(lambda: cross_val_score(Slow(), X, y, cv=15, n_jobs=2))") == 15
