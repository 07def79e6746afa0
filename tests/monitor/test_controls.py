"""After Stop and Fail item the next run works, and what the snapshot says stays true."""

import pytest

from tests import front_end
from tests.kernel import needs_torch

FAILING = """
def item(n):
    return stick(f"stuck {n}") if n < 0 else n
def fail_item(n):
    until(Path(f"stuck {n}").exists)
    [worker] = [w for w in mpnb.status()["workers"] if w["item"] and w["input"] == f"item({n})"]
    assert sys.modules["mpnb.monitor"].fail_item(worker["id"], worker["item"])
"""


@pytest.mark.parametrize(
    "call",
    ["list(Executor(1).map(item, items))", "Parallel(2)(delayed(item)(n) for n in items)"],
)
def test_the_other_items_go_on_after_one_is_failed(kernel, call):
    pytest.importorskip("joblib")
    kernel.run(FAILING + "from joblib import Parallel, delayed\nitems = [0, -1, *range(2, 40)]")
    failed = kernel.fail(f"threading.Thread(target=fail_item, args=[-1]).start()\n{call}")
    assert "item(-1) was ended by the user" in failed.error
    assert kernel.value("mpnb.partial_results()") == {n: n for n in range(40) if n != 1}


def test_a_stalled_finding_names_the_items_that_are_stuck_now(kernel):
    kernel.run(FAILING + "%config Mpnb.stall_after = 0.3")
    kernel.run("""
        def stalled():
            return "".join(f["message"] for f in mpnb.status()["findings"] if f["active"] and f["code"] == "stalled")
        pool = mp.Pool(3)
        running = pool.map_async(item, [1, -1, -2], 1)
        until(lambda: "item(-1)" in stalled() and "item(-2)" in stalled())
        assert mpnb.status()["jobs"][-1]["eta_seconds"] is None
        assert sys.modules["mpnb.monitor"].stacks().rstrip().endswith("idle")
        fail_item(-1)
        until(lambda: "item(-1)" not in stalled() and "item(-2)" in stalled())
    """)


def test_left_running_goes_with_its_pool(kernel):
    kernel.run("""
        lock = mp.Lock()
        pool = mp.Pool(1)
        running = pool.apply_async(lambda: lock and stick())
        until(Path("stuck").exists)
        mpnb.single_process()
        until(lambda: mpnb.status()["left_running"])
        %mpnb stop
        until(lambda: not mpnb.status()["left_running"])
    """)


def test_an_executor_works_after_stop(kernel):
    kernel.run("""
        from concurrent.futures.process import BrokenProcessPool
        executor = Executor(1)
        futures = executor.submit(stick), executor.submit(abs, 1)
        until(Path("stuck").exists)
        %mpnb stop
        for future in futures:
            error = future.exception()
            assert isinstance(error, mpnb.WorkerCrash) and isinstance(error, BrokenProcessPool)
    """)
    assert kernel.value("executor.submit(abs, -2).result()") == 2


@needs_torch
def test_a_persistent_loader_after_a_peek_and_after_stop(kernel):
    kernel.run("""
        from torch.utils.data import DataLoader
        loader = DataLoader(range(4), None, num_workers=2, persistent_workers=True)
        def state():
            return mpnb.status()["jobs"][-1]["state"]
        for _ in loader:
            assert state() == "running"
            break
        assert state() == "stopped"
        batches = iter(loader)
        next(batches)
        assert state() == "running"
        del batches
        assert state() == "stopped"
        %mpnb stop
    """)
    assert kernel.value("list(loader)") == [0, 1, 2, 3]


@needs_torch
def test_tune_names_a_bad_sample_in_a_few_lines(kernel):
    kernel.run("""
        from torch.utils.data import DataLoader
        class Scans:
            def __len__(self):
                return 8
            def __getitem__(self, n):
                return 1 / (n - 3)
        loader = DataLoader(Scans())
    """)
    failed = kernel.fail("%mpnb tune loader")
    said = failed.output + failed.traceback
    assert "ZeroDivisionError" in said and "sample 3" in said
    assert len(said.splitlines()) < 6 and "%mpnb debug" not in said


def test_a_saved_dashboard_has_the_work_of_later_cells(kernel):
    screen = front_end.run(kernel, "%mpnb")
    kernel.run("mp.Pool(1).map(abs, [1, 2, 3])")
    assert "3/3" in screen.outputs[0].data["text/plain"]


def test_stop_reaches_a_job_whose_arguments_are_still_being_pickled(kernel):
    kernel.run("""
        class Slow:
            def __reduce__(self):
                stopper = threading.Thread(target=mpnb.monitor.stop)
                stopper.start(), stopper.join()
                return str, ("stuck",)
        with Executor(1) as executor:
            assert "stopped by the user" in str(error_of(executor.submit(stick, Slow()).result))
            assert executor.submit(abs, -1).result() == 1
    """)
