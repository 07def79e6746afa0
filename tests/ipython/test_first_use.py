"""What `%load_ext` puts off, and that every way in brings it in."""

import pytest

from mpnb.base import deferred
from tests.kernel import METHODS, Kernel, needs_torch, posix_only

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
        new = kernel.value("sys.modules.keys() - before - {*sys.builtin_module_names}")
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


# `upset` runs at a moment when the first use is halfway through.
UPSETS = {
    "an interrupt": "signal.raise_signal(signal.SIGINT)",
    "a handler's error": "raise TimeoutError",
    "a handler that sends": "finish.set(); sender.send(2)",
    "a fork": """threading.Timer(0.2, finish.set).start()
        if not (pid := os.fork()):
            signal.alarm(100)
            os._exit(in_a_pool())
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 6""",
}


@posix_only
@pytest.mark.parametrize("upset", UPSETS)
def test_the_first_use_is_finished_whatever_happens_to_its_caller(upset):
    with Kernel() as kernel:
        quiet(kernel)
        kernel.run(f"""if True:
    import signal
    receiver, sender = mp.Pipe()
    finish, main = threading.Event(), threading.get_ident()
    def upset(*_):
        {UPSETS[upset]}
    def halfway():
        signal.pthread_kill(main, signal.SIGUSR1)
        finish.wait()
    signal.signal(signal.SIGUSR1, upset)
    deferred._waiting.insert(3, ("a slow part", halfway))
        """)
        cell = kernel.finish(kernel.start("sender.send(1)"))
        errors = {"an interrupt": "KeyboardInterrupt", "a handler's error": "TimeoutError"}
        assert cell.error.partition(":")[0] == errors.get(upset, "")
        cell = kernel.run("finish.set()\ngot = in_a_pool()")
        assert (kernel.value("got"), cell.output) == (6, "")


def test_the_first_use_may_be_deep_in_a_recursion():
    with Kernel() as kernel:
        quiet(kernel)
        cell = kernel.run("""
            import inspect
            receiver, sender = mp.Pipe()
            def descend(levels):
                return descend(levels - 1) if levels else sender.send(1)
            descend(sys.getrecursionlimit() - len(inspect.stack(0)) - 60)
        """)
        assert (kernel.value("receiver.recv(), in_a_pool()"), cell.output) == ((1, 6), "")


@pytest.mark.parametrize(
    "change",
    [
        "pickle.Unpickler = functools.partial(pickle.Unpickler, encoding='latin1')",
        "pickle.Pickler = pickle._Pickler",
        "pathlib.WindowsPath = pathlib.PosixPath = type(pathlib.Path())",
    ],
)
def test_the_notebook_may_have_replaced_a_class_of_the_standard_library(change):
    with Kernel() as kernel:
        kernel.run(f"import functools, pathlib, pickle\n{change}")
        quiet(kernel)
        assert kernel.value("in_a_pool()") == 6


@pytest.fixture
def not_loaded(monkeypatch):
    monkeypatch.setattr(deferred, "_is_loaded", False)
    monkeypatch.setattr(deferred, "_waiting", type(deferred._waiting)())


@pytest.mark.usefixtures("not_loaded")
def test_a_part_that_cannot_be_imported_is_off_and_says_so(capsys):
    replacement = deferred.replacement("mpnb.no_such_part:function")
    assert [replacement(abs, -1), replacement(abs, -2)] == [1, 2]
    assert "".join(capsys.readouterr()).count("failed, and is off") == 1
