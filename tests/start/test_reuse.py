"""A spare that has been a worker cannot be told from one that has not, or else it is not kept."""

import pytest

from tests.kernel import PRELUDE, Kernel, linux_only, needs_torch, posix_only
from tests.start.test_warm import helpers, with_library

START = """
%config Mpnb.warm_start = "spares"
import multiprocessing
def in_a_worker(function, *args):
    with mp.Pool(1) as pool:
        return pool._pool[0].pid, pool.apply(lambda: function(*args))  # To ask would spend it.

def is_kept(pid):
    return pid in [helper["pid"] for helper in mpnb.status()["helpers"]]
"""
# Each line dirties the process, and `look` would see it.
DIRT = """
import abc, atexit, builtins, codecs, collections.abc, contextvars, copyreg, csv, decimal, fractions, functools, gc
import json, logging, mimetypes, random, re, socket, string, tempfile, textwrap, warnings
import numpy as np
Path("own.py").write_text("items = []\\nclass Kind:\\n    count = 0")
Path("unseen.py").write_text("items = []")
import own
shared = {"notebook's": 1}
DIRT = '''
globals()["stray"] = 1
shared["worker's"] = 2
builtins.stray = 1
builtins.hex = oct
own.items.append(1); own.Kind.count += 1
__import__("unseen").items.append(1)
__import__("colorsys").ONE_THIRD = 0
string.digits = "x"
del string.octdigits
json.JSONEncoder.item_separator = ";"
json._default_encoder.sort_keys = True
json.dumps.__kwdefaults__["indent"] = 4
textwrap.dedent.__code__ = (lambda text: "patched").__code__
fractions.Fraction.__str__ = lambda self: "patched"
mimetypes.add_type("made/up", ".up")
re.compile.stray = 1
os.environ["STRAY"] = "1"
del os.environ["KEPT"]
os.putenv("RAW", "1")
os.chdir(tempfile.gettempdir())
os.umask(0o077)
sys.path.insert(0, "stray")
sys.setrecursionlimit(777)
sys.setswitchinterval(0.02)
sys.stdout = open(os.devnull, "w")
sys.excepthook = print
sys.setprofile(lambda *_: None)
sys.modules["stray"] = sys
gc.disable()
logging.getLogger().addHandler(logging.FileHandler("log"))
logging.getLogger("stray").setLevel(5); logging.disable(30)
warnings.simplefilter("error", BytesWarning)
signal.signal(signal.SIGTERM, lambda *_: None)
decimal.getcontext().prec = 3
csv.field_size_limit(5); csv.register_dialect("stray", delimiter="!")
socket.setdefaulttimeout(3)
copyreg.pickle(slice, lambda value: (int, ()))
collections.abc.Sequence.register(dict)
type("Plugin", (json.JSONDecoder,), {})
codecs.register_error("stray", lambda error: ("?", error.end))
atexit.register(Path(FOLDER, "exits").touch)
threading.current_thread().name = "stray"
contextvars.ContextVar("stray").set(1)
np.seterr(divide="raise"); np.set_printoptions(precision=1)
np.random.seed(0); random.seed(0)
np.ones = np.zeros
globals()["file"] = open(os.path.join(FOLDER, "unclosed"), "w"); file.write("kept")
'''.strip().splitlines()
os.environ["KEPT"], FOLDER = "1", os.getcwd()

def look():
    def works(action):
        try:
            return repr(action())
        except Exception as error:
            return type(error).__name__
    mask = os.umask(0); os.umask(mask)
    return {
        "main": ("stray" in vars(sys.modules["__main__"]), dict(shared)),
        "builtins": (hasattr(builtins, "stray"), hex(255)),
        "own": (list(own.items), own.Kind.count, list(__import__("unseen").items)),
        "imported": ("stray" in sys.modules, __import__("colorsys").ONE_THIRD),
        "string": (string.digits, hasattr(string, "octdigits"), hasattr(re.compile, "stray")),
        "json": (json.dumps({"b": [1, 2], "a": 3}), len(json.JSONDecoder.__subclasses__())),
        "code": (textwrap.dedent(" a"), str(fractions.Fraction(1, 2)), mimetypes.guess_type("a.up")),
        "environment": (dict(os.environ), os.system('exit ${RAW:-0}' if os.name == "posix" else "if defined RAW exit 1")),
        "place": (os.getcwd(), mask, list(sys.path)),
        "sys": (sys.getrecursionlimit(), sys.getswitchinterval(), sys.stdout.fileno(), sys.excepthook.__name__, sys.getprofile()),
        "gc": gc.isenabled(),
        "logging": (len(logging.root.handlers), logging.getLogger("stray").level, logging.root.manager.disable),
        "warnings": repr(warnings.filters),
        "signal": repr(signal.getsignal(signal.SIGTERM)),
        "settings": (decimal.getcontext().prec, csv.field_size_limit(), csv.list_dialects(), socket.getdefaulttimeout()),
        "registries": (slice in copyreg.dispatch_table, issubclass(dict, collections.abc.Sequence), works(lambda: codecs.lookup_error("stray"))),
        "thread": (threading.current_thread().name, threading.main_thread().is_alive()),
        "context": [variable.name for variable in contextvars.copy_context() if variable.name == "stray"],
        "numpy": (np.geterr(), repr(np.ones(1) / 3)),
        "seeded": (random.random() == random.Random(0).random(), np.random.rand() == np.random.RandomState(0).rand()),
    }

def live(lines):
    found = look()
    for line in lines:
        exec(line, globals())
    return found
"""


@pytest.fixture(scope="module")
def _reusing():
    with Kernel() as kernel, kernel.leaving_no_descriptor():
        kernel.run(PRELUDE)
        kernel.run(START)
        yield kernel


@pytest.fixture
def reusing(_reusing):
    _reusing.wait_until_warm()
    return _reusing


def test_no_life_finds_a_trace_of_another(kernel, request):
    kernel.run(START + DIRT)
    kernel.run(f"""
        %config Mpnb.reuse_workers = False
        first, fresh = in_a_worker(live, [])
        assert not is_kept(first)
        %config Mpnb.reuse_workers = True
        choice, pids = random.Random({request.config.getoption("--seed")}), []
        for lines in [DIRT, DIRT, *(choice.sample(DIRT, choice.randint(1, 12)) for _ in range(25)), []]:
            pid, found = in_a_worker(live, lines)
            assert found == fresh, {{key: (fresh[key], found[key]) for key in fresh if found[key] != fresh[key]}}
            pids.append(pid)
        assert len(set(pids)) <= 6, pids
        assert Path("exits").exists() and Path("unclosed").read_text() == "kept"
    """)


def test_the_old_process_reads_as_ended_and_reaches_nobody(reusing):
    reusing.run("""
        from multiprocessing.connection import wait
        with mp.Pool(2) as pool:
            old = list(pool._pool)
            both = mp.Barrier(2)
            pool.map(lambda _: both.wait(), range(2), 1)
        assert [(p.is_alive(), p.exitcode) for p in old] == [(False, 0)] * 2
        assert len(wait([p.sentinel for p in old], 0)) == 2 and not mp.active_children()
        assert all(is_kept(p.pid) for p in old)
        with Executor(4) as executor:
            all_four = mp.Barrier(5)
            futures = [executor.submit(all_four.wait) for _ in range(4)]
            until(lambda: all_four.n_waiting == 4)
            for process in old:
                process.terminate(), process.kill(), process.join()
            all_four.wait()
            assert len({future.result() for future in futures}) == 4
            assert executor._processes.keys() >= {p.pid for p in old}
        assert not codes()
    """)


def test_finalizers_have_run_and_output_is_shown_when_the_block_is_left(reusing):
    cell = reusing.run("""
        import weakref
        class Noisy:
            def __del__(self):
                print("deleted", flush=True)
        def task():
            global noisy, plain
            noisy, plain = Noisy(), threading.Event()
            weakref.finalize(plain, print, "finalized")
            mp.util.Finalize(None, print, ["and again"], exitpriority=0)
        assert is_kept(in_a_worker(task)[0])
        print("after")
    """)
    assert cell.output == "and again\nfinalized\ndeleted\nafter\n"


def test_each_life_flushes_its_log(reusing):
    reusing.run("""
        import logging.handlers
        def task(text):
            buffer = logging.handlers.MemoryHandler(9, target=logging.FileHandler("log"))
            logging.getLogger().addHandler(buffer)
            logging.warning(text)
        assert all(is_kept(in_a_worker(task, text)[0]) for text in "abc")
        assert Path("log").read_text().split() == [*"abc"]
    """)


def test_the_notebooks_object_is_not_finalized_in_a_worker(reusing):
    reusing.run("""
        class Folder:
            def __del__(self):
                Path("removed").touch()
        folder = Folder()
        pid, _ = in_a_worker(lambda: folder and 1)
        assert not is_kept(pid) and not Path("removed").exists()
    """)


@pytest.mark.parametrize(
    "line",
    [
        "threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
        "__import__('subprocess').Popen([sys.executable, '-c', 'import time; time.sleep(1)'])",
        "os.open(os.devnull, os.O_RDONLY)",
        "__import__('_ctypes').Py_INCREF(lambda: 0)",
        "__import__('_ctypes').Py_INCREF(b'x' * (400 << 20))",
        "__import__('gc').freeze()",
        "sys.addaudithook(print.__eq__)",
        "__import__('tempfile')._once_lock.acquire()",
        pytest.param("os.nice(1)", marks=posix_only),
    ],
)
def test_one_that_cannot_be_put_back_is_not_kept(reusing, line):
    reusing.run(f"""
        def task():
            {line}
        assert is_kept(in_a_worker(int)[0]) and not is_kept(in_a_worker(task)[0])
    """)


def test_nor_is_one_that_is_busy_stopped_or_there_to_free_memory(reusing):
    reusing.run("""
        with mp.Pool(1) as busy:
            busy.apply_async(stick)
            until(Path("stuck").exists)
        with mp.Pool(1, maxtasksperchild=1) as pool:
            limited = pool.apply(os.getpid)
        process = mp.Process(target=int)
        process.start(), process.join()
        stopped = mp.Pool(1)
        idle = stopped.apply(os.getpid)
        %mpnb stop
        assert busy._pool[0].exitcode == -signal.SIGTERM
        assert not any(map(is_kept, [busy._pool[0].pid, limited, process.pid, idle]))
        stopped.terminate()
    """)


@needs_torch
@linux_only
@pytest.mark.timeout(1000)
def test_epoch_after_epoch_takes_no_more_memory_or_descriptors(kernel, request):
    epochs = 1000 if request.config.getoption("--full") else 30
    kernel.run(START)
    kernel.run(
        f"""
        import psutil, torch
        from torch.utils.data import DataLoader
        class Samples:
            def __len__(self):
                return 8
            def __getitem__(self, index):
                found = torch.get_default_dtype() == torch.float32 and torch.is_grad_enabled()
                if index >= 6:
                    torch.set_default_dtype(torch.float64), torch.set_grad_enabled(False)
                return torch.full([100_000], found)
        loader = DataLoader(Samples(), batch_size=None, num_workers=2)
        def epochs(count):
            pids = set()
            for _ in range(count):
                batches = iter(loader)
                pids |= {{worker.pid for worker in batches._workers}}
                assert all(batch[0] for batch in batches)
            return pids
        def usage():
            return [(p.memory_info().rss, p.num_fds()) for p in map(psutil.Process, [KERNEL, *pids])]
        epochs(5)
        pids = epochs(5)
        before = usage()
        assert epochs({epochs}) == pids and len(pids) == 2
        print(before, usage())
        for (memory, descriptors), now in zip(before, usage()):
            assert now[0] < memory + (20 << 20) and now[1] <= descriptors + 8
        """,
        timeout=900,
    )


def test_a_pool_that_ends_before_a_worker_has_begun_loses_no_spare(tmp_path):
    # Only the notebook, and the first spare to get there, may finish this import.
    text = """
import os, sys, time
if "ipykernel" not in sys.modules:
    try:
        os.mkdir(".first")
    except FileExistsError:
        while not os.path.exists("go"):
            time.sleep(0.01)
"""
    with with_library(tmp_path, text, "%config Mpnb.warm_start = 'spares'") as kernel:
        kernel.run("until(lambda: len(mpnb.status()['helpers']) == 3)")
        before = helpers(kernel)
        kernel.run("with mp.Pool(2) as pool:\n    assert pool.map(abs, [-1, -2]) == [1, 2]")
        assert sorted(helpers(kernel)) == sorted(before)
        kernel.run("""
            Path("go").touch()
            both = mp.Barrier(2)
            with mp.Pool(2) as pool:
                pids = pool.map(lambda _: (both.wait(), os.getpid())[1], range(2), 1)
        """)
        assert sorted(kernel.value("pids")) == sorted(before)
