"""What decides whether a process is used again: the user's own code, and no list of libraries."""

import shutil
import subprocess
import textwrap

import pytest

from tests.kernel import PRELUDE, Kernel, linux_only, needs_torch, posix_only
from tests.start.test_reuse import START

# Installed libraries. `engine` counts as native, since it holds a shared library.
LIBRARIES = {
    "engine/__init__.py": """
        import ctypes, functools, os, threading
        from concurrent.futures import ThreadPoolExecutor
        _library = ctypes.pythonapi if os.name == "nt" else ctypes.CDLL(None)
        _calls, _executor, _pid = 0, None, None
        LEVEL, HOOKS = 1, []

        def work():
            global _calls, _pid
            import engine.parts
            _calls, _pid = _calls + 1, os.getpid()
            return _calls

        def in_a_thread():
            global _executor
            _executor = _executor or ThreadPoolExecutor(1)
            return _executor.submit(threading.get_ident).result(30)

        @functools.cache
        def describe(kind):
            return kind.__name__
    """,
    "engine/parts.py": """
        import copyreg, logging, plain
        log = logging.getLogger("engine.parts")
        plain.PLUGINS.append("parts")
        copyreg.pickle(slice, lambda value: (slice, (value.start, value.stop)))
    """,
    "plain.py": """
        import atexit, functools, random
        PLUGINS, SCALE, _session = [], 1, None
        numbers = random.Random(0)

        @functools.singledispatch
        def show(value):
            return "plain"

        @functools.cache
        def scale():
            return SCALE

        def session():
            global _session
            if _session is None:
                _session = ["open"]
                atexit.register(_session.clear)
            return list(_session)
    """,
    "plugin.py": "import plain\nplain.PLUGINS.append('plugin')",
    "backend.py": "import os\nNAME = os.environ.get('BACKEND')",
}


def with_libraries(kernel):
    for name, text in LIBRARIES.items():
        path = kernel.folder / "site-packages" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    kernel.run("sys.path.append(os.path.abspath('site-packages'))\nimport engine, plain")
    kernel.run(START)
    kernel.run("""
        def in_turn(*functions):
            '''Their results, from one process.'''
            pids, results = zip(*map(in_a_worker, functions))
            assert len(set(pids)) == 1 and is_kept(pids[0]), pids
            return results
    """)
    kernel.wait_until_warm()


@pytest.fixture(scope="module")
def _shared():
    with Kernel() as kernel:
        kernel.run(PRELUDE)
        with_libraries(kernel)
        yield kernel


@pytest.fixture
def shared(_shared):
    _shared.wait_until_warm()
    return _shared


def test_a_native_package_keeps_what_is_private_and_its_lazy_imports(shared):
    shared.run("""
        def task():
            import copyreg, logging
            found = engine.LEVEL, len(engine.HOOKS)
            engine.LEVEL = 5
            engine.HOOKS.append(task)
            calls = engine.work()
            is_whole = engine.parts.log is logging.getLogger("engine.parts") and slice in copyreg.dispatch_table
            return found, calls, is_whole, plain.PLUGINS
        results = in_turn(task, task, task)
        first = results[0][1]
        assert results == tuple(((1, 0), first + n, True, ["parts"]) for n in range(3)), results
    """)


def test_what_one_worker_imported_lazily_the_next_has(kernel):
    with_libraries(kernel)
    for way in "spares", True:
        kernel.run(f"%config Mpnb.warm_start = {way!r}\nin_a_worker(engine.work)")
        kernel.wait_until_warm()
        kernel.run("""
            with mp.Pool(1, maxtasksperchild=1) as pool:
                assert pool.apply(lambda: "engine.parts" in sys.modules)
            assert "engine.parts" not in sys.modules
        """)


def test_a_librarys_idle_thread_stays_and_works(shared):
    shared.run("assert len(set(in_turn(*[engine.in_a_thread] * 3))) == 1")


def test_a_package_in_python_is_put_back_whole(shared):
    shared.run("""
        class Mine:
            __slots__ = "x"
        def dirty():
            plain.SCALE = 3
            plain.show.register(Mine, lambda _: "mine")
            plain.show.register(int, lambda _: "number")
            engine.describe(Mine)
            return look()
        def look():
            return plain.scale(), plain.show(1), plain.session(), plain.numbers.random()
        first = plain.random.Random(0).random()
        assert in_turn(dirty, look) == ((3, "number", ["open"], first), (1, "plain", ["open"], first))
    """)


def test_the_notebooks_change_is_taken_back_when_the_notebook_takes_it_back(shared):
    shared.run("""
        def level():
            return engine.LEVEL, plain.scale()
        engine.LEVEL = plain.SCALE = 7
        pid, found = in_a_worker(level)
        engine.LEVEL = plain.SCALE = 1
        assert found == (7, 7) and in_a_worker(level) == (pid, (1, 1))
    """)


def test_what_an_own_modules_import_registered_goes_with_it(shared):
    shared.run("""
        Path("mine.py").write_text("import engine\\nengine.HOOKS.append(lambda: 0)\\nengine.LEVEL = 9")
        def load():
            __import__("mine")
            return look()
        def look():
            return len(engine.HOOKS), engine.LEVEL
        assert in_turn(load, look, load) == ((1, 9), (0, 1), (1, 9))
    """)


def test_a_library_that_only_a_task_imports(kernel):
    with_libraries(kernel)
    kernel.run("""
        def name(wanted=None):
            if wanted:
                os.environ["BACKEND"] = wanted
            import backend
            return backend.NAME
        assert [in_a_worker(name, wanted)[1] for wanted in "ab"] == ["a", "b"]
        assert in_turn(name, name) == (None, None)
        os.environ["BACKEND"] = "c"
        assert in_a_worker(name)[1] == "c" and "state_not_sent" not in codes()
        assert in_a_worker(name, "d")[1] == "d" or "state_not_sent" in codes()

        pid, _ = in_a_worker(lambda: __import__("plugin") and None)
        assert not is_kept(pid) and in_a_worker(lambda: plain.PLUGINS)[1] == []
    """)


@pytest.mark.parametrize(
    "line",
    [
        "os.getpid()",
        "getpid()",
        "mp.current_process().pid",
        "psutil.Process().memory_info()",
        "time.process_time()",
        "ctypes.pythonapi.Py_IsInitialized()",
        "len(b'x' * (400 << 20))",
        pytest.param("__import__('resource').getrusage(0)", marks=posix_only),
        pytest.param("Path('/proc/self/status').read_text()", marks=linux_only),
    ],
)
def test_what_needs_a_new_process_spends_it(shared, line):
    shared.run(f"""
        import ctypes, psutil
        from os import getpid
        def task():
            {line}
        assert not is_kept(in_a_worker(task)[0])
    """)


def test_the_pid_as_a_task_spends_the_process_too(shared):
    shared.run("""
        with mp.Pool(1) as pool:
            pid, function = pool.apply(os.getpid), pool.apply(lambda: os.getpid)
        assert not is_kept(pid) and function is os.getpid
    """)


def test_a_process_serves_one_initializer_and_a_bare_process_is_new(kernel):
    kernel.run(START)
    kernel.run("""
        def first(): pass
        def second(): pass
        def pid_with(initializer):
            with mp.Pool(1, initializer) as pool:
                pool.apply(int)
                return pool._pool[0].pid
        pids = [pid_with(each) for each in (first, second, None) * 2]
        assert pids[:3] == pids[3:] and len(set(pids)) == 3, pids
        process = mp.Process(target=int)
        process.start(), process.join()
        assert process.pid not in pids
    """)


def test_a_manager_has_a_process_of_its_own_which_is_used_again(shared):
    shared.run("""
        spares, pids = {helper["pid"] for helper in mpnb.status()["helpers"]}, set()
        for number in range(3):
            with mp.Manager() as manager:
                table = manager.dict(a=number)
                assert in_a_worker(lambda: table["a"])[1] == number
                pids.add(manager._process.pid)
        assert len(pids) == 1 and not pids & spares
        del table
    """)


def test_slow_starts_are_reported_with_their_cause(kernel):
    kernel.install(slow="import time\ntime.sleep(1.5)")
    kernel.run("import slow")
    kernel.run(START)
    kernel.run("""
        for _ in range(4):
            in_a_worker(int)
        assert "slow_start" not in codes()
    """)
    output = kernel.run('until(lambda: in_a_worker(os.getpid) and "slow_start" in codes())').output
    assert output.count("slow_start") == 1 and "asked for the pid" in output and "uuid" in output


@needs_torch
def test_the_iterator_that_tqdm_auto_never_reads_starts_nothing(kernel):
    kernel.run(START)
    kernel.run("""
        import asyncio, torch
        from torch.utils.data import DataLoader
        from tqdm.auto import tqdm
        loader = DataLoader(range(8), 2, shuffle=True, num_workers=2)
        def order(batches):
            return torch.cat(list(batches)).tolist()
        torch.manual_seed(0)
        unread, expected = order(loader), order(loader)
        before = mpnb.status()
        torch.manual_seed(0)
        bar = tqdm(loader, disable=True)
        assert not mp.active_children() and order(bar) == expected
        assert [len(mpnb.status()[part]) - len(before[part]) for part in ("jobs", "workers")] == [1, 2]
        assert order([batch async for batch in bar]) == unread
    """)


def test_a_pool_that_is_closed_and_dropped_gives_its_processes_back(shared):
    shared.run("""
        def submit():
            pool = mp.Pool(1)
            result = pool.apply_async(lambda: until(Path("finish").exists))
            pool.close()
            return pool._pool[0]
        process = submit()  # As in Keras: the pool goes when its last result comes.
        Path("finish").touch()
        until(lambda: process.exitcode is not None)
        assert process.exitcode == 0 and is_kept(process.pid)
    """)


def test_a_variable_that_the_notebook_sets_late_reaches_each_workers_programs(shared):
    shared.run("""
        import subprocess
        os.environ["SET_LATE"] = "1"
        def ask():
            command = [sys.executable, "-c", "import os; print(os.environ.get('SET_LATE'))"]
            return subprocess.check_output(command).strip()
        assert in_turn(ask, ask) == (b"1", b"1")
        del os.environ["SET_LATE"]
    """)


@needs_torch
def test_a_pools_worker_is_not_a_loaders_any_more(kernel):
    kernel.run(START)
    kernel.run("""
        from torch.utils.data import DataLoader, get_worker_info
        batches = iter(DataLoader(range(2), num_workers=1))
        pid = batches._workers[0].pid
        list(batches)
        assert in_a_worker(get_worker_info) == (pid, None)
    """)


@linux_only
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_gpu_that_any_library_has_opened_spends_the_process(kernel):
    kernel.install(
        gpu=f"import ctypes\n_driver = ctypes.CDLL('{kernel.folder}/libcuda.so.1')\n"
        "def compute():\n    _driver.open_context()"
    )
    driver = """
        static int active;
        void open_context(void) { active = 1; }
        int cuDeviceGetCount(int *count) { *count = 2; return 0; }
        int cuDeviceGet(int *device, int number) { *device = number; return 0; }
        int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *state) {
            *state = active && device == 1;
            return 0;
        }
    """
    command = "cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 -x c -"
    subprocess.run(command.split(), input=driver.encode(), cwd=kernel.folder, check=True)
    kernel.run("import gpu")
    kernel.run(START)
    kernel.run("assert is_kept(in_a_worker(int)[0]) and not is_kept(in_a_worker(gpu.compute)[0])")


def test_a_spare_that_fails_ends_without_finalizing_its_libraries(kernel):
    """HDF5 calls into Python after that, unless h5py's exit handler has run, and so crashes."""
    pytest.importorskip("h5py")
    kernel.install(fatal="import sys\nif 'ipykernel' not in sys.modules: raise KeyboardInterrupt")
    kernel.run("import h5py")
    kernel.run(START)
    kernel.wait_until_warm()
    kernel.run("spare = sys.modules['mpnb.start.in_kernel.warm'].warm.ready[0].started.child")
    kernel.run("import fatal\nassert spare.wait(100) == 1\ndel spare")
