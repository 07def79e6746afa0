"""What `%load_ext` puts off, and that every way in brings it in."""

import pytest

from mpnb.base import deferred
from tests.kernel import METHODS, Kernel, needs_torch

# No cell here shows a sign of workers, which would bring the rest of mpnb in before it is used.
QUIET = """
import os, sys, threading
mp = __import__("multi" + "processing")
Executor = getattr(__import__("concurrent.futures").futures, "ProcessPool" + "Executor")
deferred = sys.modules["mpnb.base.deferred"]
RATE = 3
def scaled(n):
    return n * RATE
def in_a_pool():
    with mp.Pool(1) as pool:
        return pool.apply(scaled, (2,))
def heavy():
    parts = ("mpnb.pools", "mpnb.start.in_kernel", "mpnb.monitor", "mpnb.pytorch", "mpnb.output.p")
    return [name for name in sys.modules if name.startswith(parts)]
"""

FIRST_USES = {
    "pool": "got = in_a_pool()",
    "executor": "with Executor(1) as executor:\n    got = executor.submit(scaled, 2).result()",
    "process": """
        shared = mp.Value("i")
        process = mp.Process(target=lambda: setattr(shared, "value", scaled(2)))
        process.start()
        process.join()
        got = shared.value
    """,
    "queue": "items = mp.SimpleQueue()\nitems.put(lambda: 6)\ngot = items.get()()",
    "threads": """
        results = []
        threads = [threading.Thread(target=lambda: results.append(in_a_pool())) for _ in "abc"]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        got = sum(results) // 3
    """,
    "background": "%%background\ngot = scaled(2)",
    "single process": "%%single_process\ngot = 6 * (mp.Pool(1).apply(os.getpid) == os.getpid())",
}


def quiet(kernel):
    kernel.run(QUIET)
    assert kernel.value("deferred.is_loaded(), heavy()") == (False, [])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("use", FIRST_USES)
def test_each_way_in_works_as_the_first(use, method):
    with Kernel(method) as kernel:
        quiet(kernel)
        output = kernel.run(FIRST_USES[use]).output + kernel.run("%mpnb wait").output
        assert (kernel.value("got"), output) == (6, "")


@needs_torch
@pytest.mark.parametrize("use", ["loader", "joblib"])
def test_libraries_bring_in_nothing_until_they_start_workers(use):
    pytest.importorskip("joblib")
    with Kernel() as kernel:
        kernel.run("import torch, joblib\ntorch.ones(2).sum(), joblib.effective_n_jobs(None)")
        quiet(kernel)
        kernel.run(
            "class Data(list):\n    def __getitem__(self, n): return torch.tensor(scaled(n))"
        )
        calls = {
            "loader": "getattr(torch.utils.data, 'Data' + 'Loader')(Data('abc'), None, None, None, None, 1)",
            "joblib": "getattr(joblib, 'Parallel')(2)(joblib.delayed(Data().__getitem__)(n) for n in range(3))",
        }  # fmt: skip
        assert kernel.value(f"[int(each) for each in {calls[use]}]") == [0, 3, 6]
        assert kernel.value("len(__import__('mpnb').status()['workers'])") >= 1


def test_the_first_use_changes_no_module_and_imports_none_that_a_users_file_could_hide():
    with Kernel() as kernel:
        quiet(kernel)
        kernel.run("before = set(sys.modules)\nreport = str(__import__('mpnb').why(scaled))")
        new = kernel.value("[name for name in sys.modules if name not in before]")
        assert {name.partition(".")[0] for name in new} == {"mpnb", "multiprocessing"}
        assert "module state" not in kernel.value("report")


def test_the_hash_seed_is_the_one_that_the_kernel_began_with():
    with Kernel(env={"PYTHONHASHSEED": "7"}) as kernel:
        quiet(kernel)
        kernel.run("os.environ['PYTHONHASHSEED'] = '8'")
        assert kernel.value("mp.Pool(1).apply(hash, ('word',))") == kernel.value("hash('word')")


def test_unloading_before_the_first_use_leaves_nothing_waiting():
    with Kernel() as kernel:
        quiet(kernel)
        kernel.run("%unload_ext mpnb")
        kernel.run("import mpnb\nmpnb.status()")
        assert kernel.value("sys.modules['mpnb.base.patching'].patcher.names()") == []
        kernel.run("%load_ext mpnb")
        assert kernel.value("in_a_pool()") == 6


def test_a_reload_before_the_first_use_connects_once():
    with Kernel() as kernel:
        kernel.run("%reload_ext mpnb")
        quiet(kernel)
        assert kernel.value("in_a_pool()") == 6
        names = kernel.value("sys.modules['mpnb.base.patching'].patcher.names()")
        assert sum(name.endswith(".showtraceback") for name in names) == 1


@pytest.fixture
def not_loaded(monkeypatch):
    monkeypatch.setattr(deferred, "_is_loaded", False)
    monkeypatch.setattr(deferred, "_waiting", type(deferred._waiting)())


@pytest.mark.usefixtures("not_loaded")
def test_an_interrupted_load_goes_on_at_the_next_use():
    done, interrupts = [], [KeyboardInterrupt]

    def slow():
        if interrupts:
            raise interrupts.pop()
        done.append("slow")

    for action in lambda: done.append("first"), slow:
        deferred.when_loaded("a feature", action)
    with pytest.raises(KeyboardInterrupt):
        deferred.load()
    assert not deferred.is_loaded()
    deferred.load()
    assert done == ["first", "slow"] and deferred.is_loaded()


@pytest.mark.usefixtures("not_loaded")
def test_a_part_that_cannot_be_imported_is_off_and_says_so(capsys):
    replacement = deferred.replacement("mpnb.no_such_part:function")
    assert [replacement(abs, -1), replacement(abs, -2)] == [1, 2]
    assert "".join(capsys.readouterr()).count("failed, and is off") == 1
