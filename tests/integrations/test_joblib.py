"""joblib's default backend, which is mpnb's, and those that a user chooses."""

import importlib.util

import pytest

from tests.kernel import PRELUDE, Kernel, needs_torch, posix_only
from tests.start.test_warm import with_library

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("joblib"), reason="needs joblib")

CELL = """
import joblib
import numpy as np
from joblib import Parallel, delayed, parallel_config

def each(function, items, **options):
    return Parallel(2, **options)(delayed(function)(item) for item in items)

def pids(**options):
    return set(each(meet, [f"{time.time_ns()}-"] * 2, **options))

def meet(prefix):
    Path(f"{prefix}{os.getpid()}").touch()
    until(lambda: len(list(Path().glob(f"{prefix}*"))) == 2)
    return os.getpid()

def living():
    return {w["pid"] for w in mpnb.status()["workers"] if w["state"] not in ("exited", "crashed")}

def last_job():
    job = mpnb.status()["jobs"][-1]
    return job["function"], job["state"], job["done"], job["total"]
"""


@pytest.fixture(scope="module")
def notebook(_module_kernel):
    _module_kernel.run(CELL)
    return _module_kernel


def test_a_call_is_one_job_and_its_workers_stay(notebook):
    notebook.run("def square(n):\n    return n * n\nfirst = pids()")
    assert notebook.value("each(square, range(500))") == [n * n for n in range(500)]
    assert notebook.value("last_job()") == ("square", "done", 500, 500)
    assert notebook.value("pids() == first == living() and KERNEL not in first")


@pytest.mark.parametrize(
    ("items", "total"),
    [
        ("[delayed(abs)(n) for n in range(50)]", 50),
        ("(delayed(abs)(n) for n in range(50))", 50),
        ("(delayed(abs)(n) for n in range(50) if n % 2)", None),
        ("(delayed(abs)(n) for n in range(10) for _ in range(5))", 50),
    ],
)
def test_the_total_is_known_in_advance_or_not_guessed(notebook, items, total):
    notebook.run(f"""
        with Parallel(2, pre_dispatch=2, batch_size=1) as parallel:
            parallel.print_progress = lambda: totals.append(last_job()[3])
            totals = []
            results = parallel({items})
    """)
    assert notebook.value("totals[0]") == total
    assert notebook.value("totals[-1] == len(results)")


def test_each_call_sees_the_notebook_as_it_is_then(notebook):
    notebook.run("""
        import functools, string
        settings, table, factor = {"rate": 1}, np.zeros(300_000), 1
        class Config:
            depth = 1
        def make():
            class Local:
                size = 1
            return Local()
        local = make()
        @functools.cache
        def scaled(n):
            return n * factor
        def look(other):
            return settings["rate"], int(table[7]) + 1, Config.depth, other.size, scaled(1), \\
                string.level
        seen = []
        for n in 1, 2, 3:
            settings["rate"] = Config.depth = type(local).size = factor = string.level = n
            table[7] = n - 1
            seen += each(look, [local] * 2)
        del settings, string.level
    """)
    assert notebook.value("seen") == [(n,) * 6 for n in (1, 1, 2, 2, 3, 3)]
    assert notebook.value("type(error_of(each, look, [local])).__name__") == "NameError"
    assert "stale_value" not in notebook.value("codes()")


def test_each_batch_gets_fresh_globals(notebook):
    notebook.run("""
        history, weights, count = [], np.zeros(300_000), 0
        class Tally:
            total = 0
        def train(n):
            global count, made
            is_new = "made" not in globals()
            history.append(n)
            weights[0] += 1
            Tally.total += 1
            count, made = count + 1, True
            return len(history), int(weights[0]), Tally.total, count, is_new
    """)
    assert notebook.value("each(train, range(6), batch_size=1)") == [(1, 1, 1, 1, True)] * 6


def test_each_batch_gets_its_function_and_globals_as_they_are_when_it_is_dispatched(notebook):
    notebook.run("""
        def changing(function, change):
            for n in range(4):
                change(n)
                yield delayed(function)(n)
        def run(function, change):
            lazily = Parallel(2, batch_size=1, pre_dispatch=1)
            return lazily(changing(function, change))[::3]
        def closure():
            held = [0]
            return run(lambda n: held[0], lambda n: held.insert(0, n))
    """)
    assert notebook.value("closure()") == [0, 3]
    assert notebook.value("run(lambda n: level, lambda n: globals().update(level=n))") == [0, 3]


def test_a_global_can_be_freed_once_the_call_is_over(notebook):
    notebook.run("""
        import gc, weakref
        table = np.ones(500_000)
        def look_up(n):
            return table[n]
        assert each(look_up, range(4)) == [1] * 4
        alive = weakref.ref(table)
        del table
    """)
    notebook.run("until(lambda: gc.collect() >= 0 and alive() is None)")


def test_a_function_that_a_module_holds_finds_its_globals_in_every_call(notebook):
    notebook.run("""
        import string
        def hook():
            return level
        string.hook, seen = hook, []
        for level in 1, 2, 3:
            seen += each(lambda _: string.hook(), range(3), batch_size=1)
        del string.hook
    """)
    assert notebook.value("seen") == [1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_what_a_setup_cell_or_an_initializer_made_stays(notebook):
    notebook.run("%%spawn_safe --setup\nmaker = os.getpid()")
    notebook.run("""
        def start(word):
            global greeting
            greeting = word
        greeting = None
        look = lambda _: (maker == os.getpid(), greeting)
    """)
    call = "each(look, range(5), batch_size=1, initializer=start, initargs=('hi',))"
    assert notebook.value(f"{call} + {call}") == [(True, "hi")] * 10


def test_large_arguments_are_memory_maps(notebook):
    notebook.run("""
        big = np.arange(400_000.0).reshape(800, 500)
        def look(a):
            return type(a).__name__, a.flags.writeable, a.flags.fnc, float(a[1, 2])
    """)
    assert notebook.value("each(look, [big, big.T, big[::2], big[:5]])") == [
        ("memmap", False, False, 502),
        ("memmap", False, True, 1001),
        ("memmap", False, False, 1002),
        ("ndarray", True, False, 502),
    ]
    for options, expected in {
        "max_nbytes=None": ("ndarray", True),
        "mmap_mode=None": ("ndarray", True),
        "mmap_mode='c'": ("memmap", True),
        "mmap_mode='r+'": ("memmap", True),
    }.items():
        assert notebook.value(f"each(look, [big], {options})[0][:2]") == expected
    notebook.run("big[1, 2] = -1\n[back] = each(lambda a: a, [big])")
    assert notebook.value("look(back)") == ("ndarray", True, False, -1)


def test_temp_folder_is_used_and_emptied(notebook):
    notebook.run("""
        def where(a):
            return Path(a.filename).parents[1].name, a
        [(folder, back)] = each(where, [np.ones(10)], max_nbytes=1, temp_folder="maps")
    """)
    assert notebook.value("folder, back.tolist()") == ("maps", [1] * 10)
    assert notebook.value("os.listdir('maps')") == []


@pytest.mark.parametrize("magic", ["", "%%single_process\n"])
def test_tasks_write_to_the_users_own_memmap(notebook, magic):
    notebook.run("""
        def fill(column, n):
            column[:] = n
            return column
        output = np.memmap(str(time.time_ns()), "int64", "w+", shape=(2, 3))
    """)
    notebook.run(magic + "back = Parallel(2)(delayed(fill)(output.T[n], n + 1) for n in range(3))")
    notebook.run("back[0][0] = 9")
    assert notebook.value("output.tolist()") == [[9, 2, 3], [1, 2, 3]]


def test_small_arrays_are_separate_copies_that_keep_their_byte_order(notebook):
    notebook.run("""
        series = np.arange(6).astype(">i4")
        def shift(window):
            window += 10
            return window
        windows = each(shift, [series[n : n + 3] for n in range(3)], batch_size=3)
    """)
    expected = [([10 + n, 11 + n, 12 + n], ">") for n in range(3)]
    assert notebook.value("[(w.tolist(), w.dtype.byteorder) for w in windows]") == expected


@pytest.mark.parametrize(
    "view", ["table", "table.T", "table[:, :-1]", "table[::-1]", "table.astype('>f8')"]
)
def test_an_array_that_every_task_is_given_is_its_own_copy_as_it_was_then(notebook, view):
    notebook.run(f"""
        table = np.arange(50_000.0).reshape(500, 100)
        given, expected = {view}, []
        def describe(a):
            return type(a).__name__, a.dtype.str, a.shape, a.flags.fnc, hash(tuple(a.flat))
        def spoil(a):
            found = describe(a), a.flags.forc
            a[:] = 0
            return found
        def calls():
            for n in range(6):
                given[3, 4] = n // 2
                expected.append((describe(given), True))
                yield delayed(spoil)(given)
    """)
    notebook.run("found = [r for call in calls() for r in Parallel(2)([call] * 3)]")
    assert notebook.value("found") == [e for e in notebook.value("expected") for _ in range(3)]


@needs_torch
def test_a_tensor_argument_is_a_copy_as_with_loky(kernel):
    kernel.run(CELL + "import torch\nweights = torch.zeros(3)")
    assert kernel.value("each(lambda w: w.add_(1).tolist(), [weights] * 3)") == [[1, 1, 1]] * 3
    assert kernel.value("weights.tolist(), weights.is_shared()") == ([0, 0, 0], False)


def test_generators(notebook):
    notebook.run("""
        def slow_first(n):
            until(lambda: n or os.path.exists("go"))
            return n
        unordered = each(slow_first, range(4), return_as="generator_unordered", batch_size=1)
        early = [next(unordered) for _ in range(3)]
        Path("go").touch()
    """)
    assert notebook.value("early, list(unordered)") == ([1, 2, 3], [0])
    notebook.run("""
        with parallel_config("mpnb"):
            both = [each(f, range(50), return_as="generator") for f in (str, float)]
    """)
    assert notebook.value("list(zip(*both))") == [(str(n), n) for n in range(50)]


def test_an_error_names_its_input_and_ends_the_other_tasks(notebook):
    notebook.run("""
        def run(name):
            if name == "slow":
                stick("began")
            until(lambda: os.path.exists("began"))
            raise KeyError(7)
        before = pids()
        error = error_of(each, run, ["slow", "bad"])
    """)
    assert notebook.value("type(error) is KeyError and error.args") == (7,)
    assert "run('bad')" in notebook.value("error.__notes__[0]")
    assert "raise KeyError(7)" in notebook.value("str(error.__cause__)")
    assert notebook.value("last_job()[:2]") == ("run", "failed")
    assert notebook.value("len(pids())") == 2


def test_inputs_are_named_in_long_batches_and_in_refusals(notebook):
    notebook.run("""
        def invert(n):
            return 1 / n, type(joblib.parallel.get_active_backend()[0]).__name__
        error = error_of(each, invert, range(-30, 70), batch_size=50)
    """)
    assert notebook.value("error.__notes__[0]") == "The input was invert(0)"
    assert notebook.value("set(each(invert, [2] * 100, batch_size=50))") == {
        (0.5, "ThreadingBackend")
    }
    assert "n['owner']" in notebook.fail("each(invert, [{'owner': threading.Thread()}])").error


def test_exception_types_are_lokys(notebook):
    notebook.run("""
        import pickle, socket
        from joblib.externals.loky.process_executor import TerminatedWorkerError
        def die(code):
            os._exit(code)
        def items():
            yield from range(20)
            raise LookupError
        crash = error_of(each, die, [77])
    """)
    assert notebook.value("isinstance(crash, TerminatedWorkerError)")
    assert "die(77)" in notebook.value("str(crash)")
    assert "exit code 77" in notebook.value("str(crash)")
    assert notebook.value("b'mpnb' not in pickle.dumps(crash)")
    assert notebook.value("type(error_of(each, stick, ['t'], timeout=0.2)) is mp.TimeoutError")
    assert notebook.value("type(error_of(each, abs, items())) is LookupError")
    refusal = "error_of(each, id, [threading.current_thread()])"
    assert notebook.value(f"isinstance({refusal}, pickle.PicklingError)")
    notebook.run("leaving = (n if n < 20 else sys.exit(3) for n in range(30))")
    assert "SystemExit" in notebook.fail("list(each(abs, leaving, return_as='generator'))").error
    assert notebook.fail("each(sys.exit, [3])").error == "SystemExit: 3"
    assert notebook.value("each(abs, [-1, -2])") == [1, 2]


def test_interrupt_stop_and_the_switch(notebook):
    assert notebook.interrupt("each(stick, ['stuck'])").error.startswith("KeyboardInterrupt")
    notebook.run("""
        def once_stuck(action):
            def wait():
                until(lambda: os.path.exists("here"))
                os.remove("here")
                action()
            threading.Thread(target=wait).start()
        def work(n):
            return os.getpid() == KERNEL if n < 1 or os.getpid() == KERNEL else stick("here")
        once_stuck(__import__("mpnb.monitor").monitor.stop)
    """)
    assert "stopped by the user" in notebook.fail("each(work, [1])").error
    notebook.run("once_stuck(mpnb.single_process)")
    try:
        assert notebook.value("each(work, [1])") == [True]
        assert notebook.value("mpnb.status()['jobs'][-1]['in_kernel']")
        assert notebook.value("each(work, range(3000))") == [True] * 3000
        assert notebook.value("list(each(work, range(9), return_as='generator'))") == [True] * 9
    finally:
        notebook.run("%mpnb single off")
    assert notebook.value("each(work, [0])") == [False]
    assert notebook.value("'ENABLE_IPC' not in os.environ")


def test_threads_and_nested_calls(notebook):
    notebook.run("""
        def nested(_):
            backend = type(joblib.parallel.get_active_backend()[0]).__name__
            return backend, set(each(lambda _: os.getpid(), range(4))) == {os.getpid()}
        def limits(_):
            pools = __import__("threadpoolctl").threadpool_info()
            return os.environ["OMP_NUM_THREADS"], {pool["num_threads"] for pool in pools}
        here = lambda _: os.getpid() == KERNEL
    """)
    assert notebook.value("each(nested, range(3))") == [("ThreadingBackend", True)] * 3
    assert notebook.value("each(here, [0], prefer='threads')") == [True]
    assert notebook.value("each(here, [0], require='sharedmem')") == [True]
    assert notebook.value("each(here, [0], prefer='processes')") == [False]
    share = notebook.value("max(joblib.cpu_count() // 2, 1)")
    assert notebook.value("each(limits, [0])") == [(str(share), {share})]
    notebook.run("with parallel_config('mpnb', inner_max_num_threads=2): seen = each(limits, [0])")
    assert notebook.value("seen") == [("2", {2})]
    notebook.run(
        "from unittest import mock\nthree = mock.patch.dict(os.environ, OMP_NUM_THREADS='3')"
    )
    notebook.run("with three: seen = each(limits, [0])")
    assert notebook.value("seen[0][0], each(limits, [0])[0][0]") == ("3", str(share))


def test_idle_workers_leave(notebook):
    notebook.run("pids(idle_worker_timeout=0.1)\nuntil(lambda: not living())")
    assert notebook.value("len(pids())") == 2


@posix_only
def test_the_kernel_is_never_forked():
    with Kernel("fork") as kernel:
        kernel.run(PRELUDE + CELL)
        assert kernel.value("each(lambda _: 'ipykernel.zmqshell' in sys.modules, [0])") == [False]
        kernel.run("def outer(n):\n    return sum(each(abs, range(n)))")
        kernel.run("with Executor(1) as executor:\n    total = executor.submit(outer, 4).result()")
        assert kernel.value("total") == 6


def test_what_the_user_chose_is_left_alone_and_the_default_comes_back():
    with Kernel(load=False) as kernel:
        kernel.run(PRELUDE + CELL + "default = lambda: type(Parallel(2)._backend).__name__")
        kernel.run("%load_ext mpnb\nmade_earlier = Parallel(2)")
        kernel.run("""
            class Sum:
                def __init__(self, values):
                    self.value = float(values.sum()) + offset
            offset, table = 1, np.ones(300_000)
        """)
        for backend, seen in ("loky", 0), ("multiprocessing", 2), (None, 4):
            kernel.run(f"sums = each(Sum, [table] * 2, backend={backend!r})")
            assert kernel.value("[s.value for s in sums if type(s) is Sum]") == [300_001] * 2
            assert kernel.value("len(mpnb.status()['workers'])") == seen
        kernel.run("%config Mpnb.joblib = False")
        assert kernel.value("default()") == "LokyBackend"
        kernel.run("%config Mpnb.joblib = True")
        assert kernel.value("default()") == "MpnbBackend"
        kernel.run("%unload_ext mpnb\nuntil(lambda: not living())")
        assert kernel.value("default(), 'mpnb' in joblib.parallel.BACKENDS") == (
            "LokyBackend",
            False,
        )
        assert kernel.value("made_earlier([delayed(abs)(-1)]), living()") == ([1], set())
        kernel.run("""
            joblib.register_parallel_backend("own", joblib.parallel.ThreadingBackend, True)
            %load_ext mpnb
        """)
        assert kernel.value("default()") == "ThreadingBackend"


@pytest.mark.skipif(not importlib.util.find_spec("sklearn"), reason="needs scikit-learn")
def test_scikit_learn_gives_lokys_scores(kernel):
    kernel.run(CELL)
    kernel.run("""
        from sklearn.base import BaseEstimator, TransformerMixin
        from sklearn.datasets import make_classification
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import GridSearchCV, cross_val_score
        from sklearn.pipeline import make_pipeline

        X, y = make_classification(3000, 50, n_informative=9, random_state=0)
        kept = [30]
        class First(TransformerMixin, BaseEstimator):
            def fit(self, X, y=None):
                return self
            def transform(self, X):
                return X[:, : kept[0]]
        model = make_pipeline(First(), LogisticRegression())
        def scores():
            search = GridSearchCV(model, {"logisticregression__C": [1e-3, 1]}, cv=3, n_jobs=2)
            means = search.fit(X, y).cv_results_["mean_test_score"]
            return [*means.tolist(), *cross_val_score(model, X, y, n_jobs=2).tolist()]
    """)
    seen = []
    for count in 30, 10:
        kernel.run(f"kept[0] = {count}\nwith parallel_config('loky'):\n    lokys = scores()")
        seen.append(kernel.value("scores()"))
        assert seen[-1] == kernel.value("lokys")
    assert seen[0] != seen[1]
    assert kernel.value("last_job()") == ("_fit_and_score", "done", 5, 5)
    assert kernel.value("codes()") == []
    kernel.run("joblib.externals.loky.get_reusable_executor(reuse=True).shutdown()")


def test_a_librarys_local_function_has_its_globals_as_under_loky(tmp_path):
    text = """
import threading
def reader(value):
    global helper, chosen
    helper, chosen = threading.Thread(), value  # A package that holds a thread is not sent.
    return lambda _: chosen
"""
    with with_library(tmp_path, text) as kernel:
        kernel.run(CELL)
        for value in "first", "second":
            assert kernel.value(f"each(library.reader({value!r}), range(2))") == [value] * 2
