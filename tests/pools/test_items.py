"""Items are counted and named, and one that goes wrong costs only itself."""

import collections
import dataclasses
import enum
import pathlib

import pytest

from mpnb.workers.inputs import MOST, call_text

HELPERS = """
    import functools
    from mpnb import monitor
    def job(*names):
        last = mpnb.status()["jobs"][-1]
        return tuple(last[name] for name in names or ("state", "done", "failed", "total"))
    def worker_at(text):
        return until(lambda: [w for w in mpnb.status()["workers"] if w["input"] == text and w["item"]])[0]
    def notes(error):
        return "\\n".join(getattr(error, "__notes__", ()))
    def log(n):
        with open("ran", "a") as file:
            file.write(f"{n} ")
    def ran():
        return sorted(map(int, Path("ran").read_text().split()))
    for name in "ran", "stuck":
        Path(name).unlink(missing_ok=True)
"""


@pytest.fixture
def cells(shared):
    shared.run(HELPERS)
    yield shared
    shared.run("%config Mpnb.task_timeout = None\n%config Mpnb.replace_crashed_workers = False")


class Costly:
    def __repr__(self):
        raise AssertionError("it was called")


@dataclasses.dataclass(slots=True)
class Config:
    rate: float
    layers: list


Color, Point = enum.Enum("Color", "RED"), collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("run-37", "'run-37'"),
        ((1,), "(1,)"),
        ({"lr": 0.1, "on": [None]}, "{'lr': 0.1, 'on': [None]}"),
        (list(range(10**5)), "[0, 1, 2, 3, 4, 5, ...]"),
        (Config(0.1, [8]), "Config(rate=0.1, layers=[8])"),
        (Point(1, Color.RED), "Point(x=1, y=Color.RED)"),
        (pathlib.PurePosixPath("a/b.png"), "Path('a/b.png')"),
        ([Costly(), len], "[<Costly>, len]"),
        (1 << 100_000, "<int of 100001 bits>"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_input_reads_as_it_was_written(value, text):
    assert call_text("f(", [value], {"k": 2}) == f"f({text}, k=2)"


def test_a_long_or_endless_input_is_short_and_keeps_its_ends():
    (ring := []).append(ring)
    text = call_text("f(", [ring, "/data/" + "x" * 10**6 + "/7.png"], {})
    assert len(text) <= MOST and "'/data/" in text and text.endswith("/7.png')")


@pytest.mark.parametrize("single", ["off", "on"])
def test_every_way_of_giving_work_is_one_job_of_items(cells, single):
    cells.run(f"%mpnb single {single}")
    cells.run(f"""
        def twice(n):
            return 2 * n
        before = mpnb.status()["jobs"][-1:]
        with mp.Pool(2) as pool, Executor(2) as executor:
            for way in [
                lambda: pool.map(twice, range(30)),
                lambda: pool.starmap(twice, zip(range(30))),
                lambda: list(pool.imap(twice, range(30), 4)),
                lambda: sorted(pool.imap_unordered(twice, iter(range(30)))),
                lambda: [pool.apply(twice, (n,)) for n in range(30)],
                lambda: list(executor.map(twice, range(30), chunksize=7)),
                lambda: list(executor.map(twice, iter(range(30)))),
                lambda: [f.result() for f in [executor.submit(twice, n) for n in range(30)]],
            ]:
                last = mpnb.status()["jobs"][-1:]
                assert way() == list(range(0, 60, 2))
                assert job() == ("done", 30, 0, 30), job()
                assert job("function", "in_kernel") == ("twice", {single == "on"})
                assert not last or job("id")[0] == last[0]["id"] + 1
                assert sum(span["count"] for s in job("strips")[0] for span in s["spans"]) == 30
    """)


@pytest.mark.parametrize("single", ["off", "on"])
def test_an_exception_names_its_input_and_the_map_keeps_the_rest(cells, single):
    cells.run(f"%mpnb single {single}")
    cells.run("""
        class Run:
            def __init__(self, n): self.n = n
        def check(run, scale=1):
            n, run.n = run.n, "changed"
            return n * scale if n != 7 else {}["key"]
        with mp.Pool(2) as pool, Executor(1) as executor:
            error = error_of(pool.map, check, [Run(n) for n in range(20)], 5)
            assert error.args == ("key",) and "check(Run(n=7))" in notes(error), notes(error)
            assert "partial_results" in notes(error) and job() == ("failed", 17, 1, 20)
            assert mpnb.partial_results() == {n: n for n in range(20) if n not in (7, 8, 9)}
            assert "check(Run(n=7), scale=2)" in notes(executor.submit(check, Run(7), scale=2).exception())
            error = error_of(list, executor.map(functools.partial(divmod, 6), range(-40, 9), chunksize=25))
            assert "divmod(..., 0)" in notes(error), notes(error)
            assert mpnb.partial_results() == {n: divmod(6, n - 40) for n in range(40)}
    """)


def test_results_that_were_sent_ahead_are_those_of_one_pickle(cells):
    cells.run("""
        import numpy as np
        def into(n, buffer=np.zeros(200_000), seen=[]):
            time.sleep(0.015)
            buffer[0] = n
            seen.append(n)
            return (buffer if large else seen), np.full(200_000, n) if large else n
        for large in False, True:
            with mp.Pool(1) as pool:
                shared, own = zip(*pool.map(into, range(4), 4))
                assert all(value is shared[0] for value in shared)
                assert [np.max(value) for value in own] == [0, 1, 2, 3]
                fresh = pool.map(lambda n: time.sleep(0.015) or np.full(200_000, n), range(5), 5)
                assert [array[-1] for array in fresh] == [0, 1, 2, 3, 4]
    """)


def test_a_timeout_fails_one_item_of_a_chunk_and_runs_each_other_once(cells):
    cells.run("""
        %config Mpnb.task_timeout = 0.5
        def work(n):
            log(n)
            return stick() if n in (3, 9) else -n
        with mp.Pool(1) as pool:
            error = error_of(pool.map, work, range(10), 10)
            assert type(error) is mpnb.TaskTimeout and "work(3)" in str(error) and "in stick" in str(error)
            assert mpnb.partial_results() == {n: -n for n in range(9) if n != 3}
            assert ran() == list(range(10)) and job() == ("failed", 8, 2, 10)
            assert pool.map(time.sleep, [0.1] * 7, 7) == [None] * 7
        assert "timed out" in [w["ending"] for w in mpnb.status()["workers"]]
    """)


def test_one_stuck_item_can_be_failed_alone(cells):
    cells.run("""
        def work(n):
            return stick() if n == 1200 else n
        with mp.Pool(1) as pool:
            pending = pool.map_async(work, range(2000), 2000)
            stuck = worker_at("work(1200)")
            assert job() == ("running", 1200, 0, 2000) and "work(1200)" in monitor.stacks()
            assert job("strips")[0][0]["spans"][-1]["input"] == "work(1200)"
            assert not monitor.fail_item(stuck["id"], stuck["item"] + "1")
            assert monitor.fail_item(stuck["id"], stuck["item"])
            assert "work(1200) was ended by the user" in str(error_of(pending.get))
            assert mpnb.partial_results() == {n: n for n in range(2000) if n != 1200}
            assert job() == ("failed", 1999, 1, 2000)
    """)


def test_an_executors_map_goes_on_after_a_crash_only_when_told_to(cells):
    cells.run("""
        def work(n):
            return os._exit(5) if n == 2 else n
        with Executor(1) as executor:
            error = error_of(list, executor.map(work, range(6)))
        assert "work(2)" in str(error) and "replace_crashed_workers" in notes(error)
        assert mpnb.partial_results() == {0: 0, 1: 1} and job() == ("failed", 2, 1, 6)
        crash = mpnb.status()["workers"][-1]["crash"]
        assert (crash["cause"], crash["input"]) == ("exit code 5", "work(2)")
        %config Mpnb.replace_crashed_workers = True
        with Executor(1) as executor:
            assert type(error_of(list, executor.map(work, range(6), chunksize=6))) is mpnb.WorkerCrash
            assert mpnb.partial_results() == {n: n for n in (0, 1, 3, 4, 5)}
            assert executor.submit(work, 7).result() == 7
    """)


def test_an_interrupted_map_keeps_what_finished_and_counts_nothing_else(cells):
    cells.run("pool = mp.Pool(1)\nwork = lambda n: stick() if n == 3 else time.sleep(0.02) or n")
    assert "partial_results" in cells.interrupt("pool.map(work, range(8), 8)").traceback
    cells.run("""
        until(lambda: mpnb.status()["workers"][-1]["state"] == "idle")
        assert mpnb.partial_results() == {0: 0, 1: 1, 2: 2} and job() == ("stopped", 3, 0, 8)
        assert mpnb.status()["workers"][-1]["tasks_done"] == 0
    """)


def test_a_handed_over_job_goes_on_in_the_kernel(cells):
    cells.run("""
        def work(n):
            log(n)
            time.sleep(0.02)
            if n == 3 and os.getpid() != KERNEL:
                stick()
            return job("state", "in_kernel") if os.getpid() == KERNEL else None
        with mp.Pool(1) as pool:
            pending = pool.map_async(work, range(6), 6)
            until(Path("stuck").exists)
            mpnb.single_process()
            assert pending.get() == [None] * 3 + [("running", True)] * 3
        assert ran() == [0, 1, 2, 3, 3, 4, 5] and job() == ("done", 6, 0, 6)
    """)


def test_a_crash_is_told_in_the_cell_only_if_no_one_gets_it(cells):
    cells.run("pool = mp.Pool(1)")
    assert "_exit(3)" in cells.run("pool.apply_async(os._exit, (3,)).wait()").output
    assert not cells.run("error_of(pool.apply, os._exit, (4,));").output


def test_endings_are_in_true_words(cells):
    cells.run("""
        with mp.Pool(1) as pool:
            pool.map(abs, [1])
        process = mp.Process(target=lambda: int("x"))
        process.start(), process.join()
        pooled, raised = mpnb.status()["workers"][-2:]
        assert (pooled["state"], pooled["ending"]) == ("exited", "finished"), pooled
        assert (raised["state"], raised["ending"]) == ("exited", "raised ValueError"), raised
        assert raised["crash"]["line"].startswith("cell ") and 'int("x")' in raised["crash"]["source"]
    """)


@pytest.mark.parametrize(
    "wait",
    [
        "process.start(); mp.Event().wait()",
        "process.start(); items = mp.JoinableQueue(); items.put(1); items.join()",
        "process.start(); process.join()",
        "pool = mp.Pool(1); pool.apply_async(stick); pool.close(); pool.join()",
        "with Executor(1) as executor: executor.submit(stick)",
        "with mp.Manager() as manager: process.start(); manager.Queue().get()",
        "with mp.Manager() as manager: process.start(); manager.Event().wait()",
    ],
)
def test_stop_ends_the_cell_with_an_error(cells, wait):
    cells.run("""
        process = mp.Process(target=stick)
        stopper = threading.Thread(target=lambda: (until(Path("stuck").exists), monitor.stop()))
        stopper.start()
    """)
    error = cells.fail(wait).error
    assert error.startswith("WorkerCrash") and "stopped by the user" in error
    cells.run("stopper.join()\nassert not mp.Event().wait(0.01)")
