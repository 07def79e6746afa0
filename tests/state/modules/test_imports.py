"""What a worker imports, under what conditions, and what it keeps of its own import."""

import re

import pytest

from tests.state.modules.support import StateKernel
from tests.state.modules.test_modules import INSTALLED, not_sent, write

LOGGED = "open('imports', 'a', buffering=1).write(__name__ + ' ')\n"


def imports(kernel):
    return (kernel.folder / "imports").read_text().split()


def test_plain_data_from_a_module_does_not_import_it(kernel):
    write(kernel, "utils.py", LOGGED + "import pathlib\nNAMES, ROOT = ['a'], pathlib.Path('data')")
    kernel.run("from utils import NAMES, ROOT\nimport utils\nutils.NAMES.append('b')")
    assert kernel.value("in_worker(lambda: [*NAMES, str(ROOT)])") == ["a", "b", "data"]
    assert imports(kernel) == ["utils"]


def test_data_is_the_modules_own_once_the_work_reaches_the_module(kernel):
    write(kernel, "utils.py", "NAMES = ['a']\ndef add(): NAMES.append('b')")
    kernel.run("""
        from utils import NAMES, add
        pool = mp.Pool(1)
        assert pool.apply(lambda: NAMES) == ['a']
    """)
    assert kernel.value("pool.apply(lambda: add() or NAMES)") == ["a", "b"]


def test_only_the_submodule_that_the_work_uses_is_imported(kernel):
    write(kernel, "project/__init__.py", "")
    write(kernel, "project/config.py", "RATE = 1")
    write(kernel, "project/train.py", LOGGED + "from project import config\nconfig.RATE = STEP = 2")
    kernel.run("import project.train\nproject.train.STEP = 3")
    assert kernel.value("in_worker(lambda: project.config.RATE)") == 2
    assert imports(kernel) == ["project.train"]
    assert kernel.value("in_worker(lambda: (project.config.RATE, project.train.STEP))") == (2, 3)


def test_what_an_import_set_in_a_library_follows_without_that_import(kernel):
    write(kernel, f"{INSTALLED}/tool.py", "LEVEL, COUNT = 0, 0")
    write(kernel, "utils.py", LOGGED + "import tool\ntool.LEVEL = 1\ntool.COUNT += 1")
    kernel.run("import utils, tool")
    assert kernel.value("in_worker(lambda: tool.LEVEL)") == 1
    assert imports(kernel) == ["utils"]
    kernel.run("tool.LEVEL = 2")
    assert kernel.value("in_worker(lambda: (__import__('utils').tool.LEVEL, tool.COUNT))") == (2, 1)


def test_a_late_import_undoes_no_setting_and_no_seed(kernel):
    write(kernel, "utils.py", """
        import csv, logging, random
        csv.field_size_limit(10)
        logging.getLogger("study").setLevel(10)
        random.seed(0)
        def look(_):
            return csv.field_size_limit(), logging.getLogger("study").level, random.random()
    """)  # fmt: skip
    kernel.run("import utils, csv, logging\ncsv.field_size_limit(20)")
    kernel.run("logging.getLogger('study').setLevel(30)")
    kernel.run(
        "with mp.Pool(1, maxtasksperchild=1) as pool:\n    got = pool.map(utils.look, [0, 1], 1)"
    )
    first, second = kernel.value("got")
    assert first[:2] == second[:2] == (20, 30) and first[2] != second[2]


def test_an_import_sees_the_changes_that_the_kernels_import_saw(kernel):
    write(kernel, "config.py", "SIZE, NAME = 1, 'old'")
    write(kernel, "model.py", "from config import SIZE, NAME")
    kernel.run("import config\nconfig.SIZE = 2\nimport model\nconfig.NAME = 'new'")
    for first in "config", "model":
        look = f"({first}, model.SIZE, model.NAME, config.SIZE, config.NAME)[1:]"
        assert kernel.value(f"in_worker(lambda: {look})") == (2, "old", 2, "new")
    assert kernel.value("in_worker(lambda: (model.SIZE, model.NAME))") == (2, "old")
    assert not_sent(kernel) == []


def test_an_import_has_the_folder_and_variables_that_it_had_in_the_kernel(kernel):
    write(kernel, "paths.py", "import os\nHOME, MODE = os.getcwd(), os.getenv('MODE')")
    kernel.run("import paths\nos.mkdir('deeper'); os.chdir('deeper'); os.environ['MODE'] = 'fast'")
    kernel.run("look = lambda: (paths.HOME, paths.MODE, os.getcwd(), os.getenv('MODE'))")
    assert kernel.value("in_worker(look)") == kernel.value("look()")
    assert not_sent(kernel) == []


def test_text_that_differs_stays_the_workers_own_with_one_warning(kernel):
    write(kernel, "run.py", "import os, uuid\nNAME, _TOKEN = uuid.uuid4().hex, os.getpid()")
    kernel.run("import run\nlook = lambda: (run.NAME, run._TOKEN == os.getpid())")
    names = [kernel.value("in_worker(look)") for _ in range(2)]
    assert len({*names, kernel.value("look()")}) == 3 and all(is_own for _, is_own in names)
    [warning] = not_sent(kernel)
    assert "run.NAME" in warning and "_TOKEN" not in warning


@pytest.mark.parametrize("folder", [".", INSTALLED])
def test_data_that_differs_is_the_kernels(kernel, folder):
    write(kernel, f"{folder}/noise.py", """
        import numpy
        rng = numpy.random.default_rng()
        SCALE, SMALL, LARGE = rng.random(), rng.random(3), rng.random(100_000)
        def look():
            return SCALE, SMALL.tolist(), float(LARGE.sum())
    """)  # fmt: skip
    kernel.run("import noise")
    assert kernel.value("in_worker(noise.look)") == kernel.value("noise.look()")
    assert not_sent(kernel) == []


GENERATORS = {
    "random.Random({})": "{}.random()",
    "numpy.random.RandomState({})": "{}.rand()",
    "numpy.random.default_rng({})": "{}.random()",
}


@pytest.mark.parametrize("folder", [".", INSTALLED])
def test_each_worker_has_its_own_stream_of_a_modules_generator(kernel, folder):
    lines = ["import random, numpy", "def draw(_):", "    return " + ", ".join(
        draw.format(f"{state}[{n}]") for state in ("UNSEEDED", "USED", "LAZY") for n, draw in enumerate(GENERATORS.values())
    )]  # fmt: skip
    lines += [
        f"UNSEEDED = [{', '.join(make.format('') for make in GENERATORS)}]",
        f"USED = [{', '.join(make.format(0) for make in GENERATORS)}]",
        f"LAZY = None\ndef start():\n    global LAZY\n    LAZY = [{', '.join(make.format(1) for make in GENERATORS)}]",
    ]
    write(kernel, f"{folder}/sim.py", "\n".join(lines))
    kernel.run("import sim, multiprocessing\nsim.start()\nfor each in sim.USED: each.random()")
    kernel.wait_until_warm()
    kernel.run(
        "with mp.Pool(1, maxtasksperchild=1) as pool:\n    got = pool.map(sim.draw, range(3), 1)"
    )
    assert [len(set(draws)) for draws in zip(*kernel.value("got"), strict=True)] == [3] * 9
    assert not_sent(kernel) == []


def test_a_seeded_generator_repeats_itself_in_a_new_kernel():
    def draws():
        with StateKernel() as kernel:
            kernel.load(False)
            write(kernel, "sim.py", "import random\nrng = random.Random()")
            kernel.run("import multiprocessing as mp, sim\nsim.rng.seed(3)")
            return kernel.value("[in_worker(lambda: sim.rng.random()) for _ in range(2)]")

    first = draws()
    assert first == draws() and first[0] != first[1]


def test_a_living_pool_keeps_what_a_task_changed_and_lets_go_of_old_values(kernel):
    write(kernel, "days.py", "OPTIONS, current = {'a': 1, 'b': 1}, None")
    kernel.run("""
        import days, numpy, weakref
        pool = mp.Pool(1)
        pool.apply(lambda: days.OPTIONS.update(a='mine'))
        days.current = numpy.zeros(300_000)
        first = weakref.ref(days.current)
    """)
    kernel.run("assert pool.apply(lambda: days.current[0]) == 0")
    kernel.run("days.OPTIONS.update(a=2, b=2); days.current = numpy.ones(300_000)")
    look = "pool.apply(lambda: (days.OPTIONS, float(days.current[0])))"
    assert kernel.value(look) == ({"a": "mine", "b": 2}, 1)
    kernel.run("pool.apply(int)")
    assert kernel.value("__import__('gc').collect() * 0 or first() is None")


@pytest.mark.parametrize(
    "drop", ["data.ROWS = data.MODEL = None", "data.ROWS.clear(); del data.MODEL"]
)
def test_what_a_module_lets_go_of_is_freed(kernel, drop):
    write(kernel, "data.py", """
        import numpy
        class Row: ...
        class Model:
            def __init__(self): self.weights = {"first": numpy.ones(100_000)}
        ROWS, MODEL = [Row() for _ in range(20_000)], Model()
    """)  # fmt: skip
    kernel.run(
        "import data, weakref\nwatched = [*map(weakref.ref, [data.ROWS[5], data.MODEL.weights['first']])]"
    )
    kernel.run(drop)
    assert (
        kernel.value("__import__('gc').collect() * 0 or [r() is None for r in watched]")
        == [True] * 2
    )
    kernel.run("look = lambda: (data.ROWS, getattr(data, 'MODEL', 'deleted'))")
    assert kernel.value("in_worker(look)") == kernel.value("look()")


def test_a_modules_handlers_write_each_line_once(kernel):
    write(kernel, "logs.py", LOGGED + """
import logging
class Loud(logging.Formatter):
    def format(self, record): return record.getMessage().upper()
logging.getLogger("plain").addHandler(logging.FileHandler("plain.log"))
(handler := logging.FileHandler("loud.log")).setFormatter(Loud())
logging.getLogger("loud").addHandler(handler)
""")  # fmt: skip
    kernel.run("import logs, logging\nin_worker(lambda: logging.getLogger('plain').warning('a'))")
    assert imports(kernel) == ["logs"]
    kernel.run(
        "in_worker(lambda: [logging.getLogger(n).warning('b') for n in ('loud', 'plain', 'loud')])"
    )
    assert (kernel.folder / "plain.log").read_text().split() == ["a", "b"]
    assert (kernel.folder / "loud.log").read_text().split() == ["B", "B"]


@pytest.mark.parametrize("warm_start", [True, "spares", False])
@pytest.mark.parametrize("line", ["open('kept/notes', 'w').close()", "shutil.rmtree('kept')"])
def test_a_library_that_changes_the_users_files_is_imported_only_for_a_task(
    kernel, warm_start, line
):
    write(kernel, f"{INSTALLED}/tidy/part.py", "VALUE = 1")
    write(kernel, f"{INSTALLED}/tidy/__init__.py", f"""
        import shutil, tidy.part
        try:
            {line}
        except BaseException:
            pass
        def look(): return part.VALUE
    """)  # fmt: skip
    kernel.run(f"%config Mpnb.warm_start = {warm_start!r}\nimport multiprocessing, tidy")
    kernel.run("os.makedirs('kept', exist_ok=True); Path('kept/notes').write_text('mine')")
    if warm_start:
        kernel.wait_until_warm()
    assert kernel.value("in_worker(int), Path('kept/notes').read_text()") == (0, "mine")
    assert kernel.value("in_worker(tidy.look)") == 1


def test_a_module_that_was_changed_before_loading_keeps_what_its_import_opened():
    with StateKernel() as kernel:
        write(kernel, "store.py", """
            import os, tempfile
            NAME, SIZES, _folder = "default", {"a": 1}, tempfile.mkdtemp(dir=".")
        """)  # fmt: skip
        kernel.run(
            "import multiprocessing as mp, store\nstore.NAME = 'mine'; store.SIZES = SIZES = {'a': 2}"
        )
        kernel.load()
        name, size, folder = kernel.value(
            "in_worker(lambda: (store.NAME, SIZES['a'], store._folder))"
        )
        assert (name, size) == ("mine", 2) and folder != kernel.value("store._folder")
        assert kernel.not_sent() == []


def test_an_object_that_keeps_state_in_a_class_of_its_own_is_filled_once(kernel):
    write(kernel, f"{INSTALLED}/zones.py", """
        def lazy(source):
            class Lazy(list):
                def __len__(self):
                    self.extend(source)
                    del Lazy.__len__
                    return len(self)
            return Lazy()
        NAMES = lazy("abc")
    """)  # fmt: skip
    assert kernel.value("len((zones := __import__('zones')).NAMES)") == 3
    assert kernel.value("in_worker(lambda: len(zones.NAMES))") == 3


def test_what_one_instance_learnt_before_loading_does_not_spread_to_its_class():
    with StateKernel() as kernel:
        write(kernel, f"{INSTALLED}/signs.py", """
            class Number:
                unknown = {}
                def __init__(self, value):
                    self.value, self.facts = value, self.unknown
                def is_negative(self):
                    if "negative" not in self.facts:
                        self.facts = {"negative": self.value < 0}
                    return self.facts["negative"]
            ONE = Number(1)
        """)  # fmt: skip
        kernel.run("import multiprocessing as mp, signs\nsigns.ONE.is_negative()")
        kernel.load()
        assert kernel.value("in_worker(lambda: signs.Number(-2).is_negative())") is True


def test_a_library_that_another_used_before_loading_is_given_its_whole_state():
    with StateKernel() as kernel:
        write(kernel, f"{INSTALLED}/digits.py", """
            has_begun, KNOWN = False, {}
            def ask(name):
                global has_begun
                has_begun = True
                KNOWN[name] = len(KNOWN)
        """)  # fmt: skip
        write(kernel, f"{INSTALLED}/algebra.py", """
            import digits
            def ask(name): digits.ask(name)
            def look(): return digits.has_begun, digits.KNOWN
        """)  # fmt: skip
        kernel.run("import multiprocessing as mp, algebra\nalgebra.ask('pi')")
        kernel.load()
        kernel.run("algebra.ask('e')")
        assert kernel.value("in_worker(algebra.look)") == (True, {"pi": 0, "e": 1})


_WITH_NATIVE_CODE = "\nimport numpy._core._multiarray_umath as _core\n"
_PLACES = {
    "own": ("tool.py", ""),
    "installed": (f"{INSTALLED}/tool.py", ""),
    "native": (f"{INSTALLED}/tool.py", _WITH_NATIVE_CODE),
}


@pytest.mark.parametrize("place", _PLACES)
def test_a_helper_class_that_a_metaclass_stores_in_its_module(kernel, place):
    file, more = _PLACES[place]
    write(kernel, file, """
class Meta(type):
    def __init__(cls, name, bases, body):
        cls.Table = globals()[f"{name}Table"] = type(f"{name}Table", (), {"model": cls})
class Model(metaclass=Meta):
    pass
""" + more)  # fmt: skip
    kernel.run("import tool\nclass Sale(tool.Model): pass")
    assert kernel.value("in_worker(lambda: Sale.Table.model is Sale)")
    assert kernel.value("in_worker(lambda: tool.SaleTable is Sale.Table)")
    assert kernel.value("in_worker(lambda: Sale.Table) is Sale.Table")
    assert not not_sent(kernel)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("place", ["installed", "native"])
def test_a_packages_timers_and_counters_give_no_warning(place, is_late):
    with StateKernel() as kernel:
        file, more = _PLACES[place]
        write(kernel, file, """
import threading, time
STARTED, last_call, total_seconds, calls = time.time(), 0.0, 0.0, 0
timings, _lock = {"work": 0.0}, threading.Lock()
class Clock:
    began = time.monotonic()
def note(seconds):
    global last_call, total_seconds, calls
    with _lock:
        last_call, total_seconds, calls = time.time(), total_seconds + seconds, calls + 1
        timings["work"] += seconds
def work(n):
    note(0.5)
    return 2 * n
""" + more)  # fmt: skip
        use = f"import sys; sys.path.append({INSTALLED!r}); import tool; tool.work(1)"
        kernel.run(use if is_late else "pass")
        kernel.load()
        kernel.run(f"{use}\nimport multiprocessing\npool = multiprocessing.Pool(1)")
        for _ in range(2):
            assert kernel.value("tool.work(1), pool.apply(tool.work, [2])") == (2, 4)
        assert not kernel.not_sent()


@pytest.mark.parametrize(
    ("change", "warned_of"),
    [
        ("pass", None),
        ("def never_called(x): x.token = x.serial = x.ticket = 1", None),
        ("tool.client.timeout = 5", "tool.client.timeout"),
        ("setattr(tool.client, 'time' + 'out', 5)", "tool.client.timeout"),
    ],
)
def test_after_a_late_load_a_librarys_code_tells_a_setting_from_a_label(change, warned_of):
    with StateKernel() as kernel:
        write(kernel, f"{INSTALLED}/tool.py", """
            import itertools, os, uuid
            _tickets = itertools.count(os.getpid())
            class Client:
                def __init__(self, timeout):
                    self.timeout = timeout
                    self.token = str(uuid.uuid4())
                    self.ticket = next(_tickets)
            class Symbol:
                _count = os.getpid()
                def __init__(self):
                    serial = Symbol._count
                    Symbol._count += 1
                    self.serial = serial
            client, symbol = Client(len("abc") * 100), Symbol()
        """)  # fmt: skip
        kernel.run(f"import sys; sys.path.append({INSTALLED!r}); import tool\n{change}")
        kernel.load()
        kernel.run("import multiprocessing\nmultiprocessing.Pool(1).apply(lambda: tool.symbol)")
        said = re.findall(r"their own (.*?): ", str(kernel.not_sent()))
        assert said == ([warned_of] if warned_of else [])


def test_a_private_value_that_was_set_before_a_late_load_is_warned_of():
    with StateKernel() as kernel:
        write(kernel, "tool.py", """
            import os
            _level, _pid = int(os.environ.get("LEVEL", "1")), os.getpid()
            def set_level(level):
                global _level
                _level = level
        """)  # fmt: skip
        kernel.run("import tool\ntool.set_level(5)")
        kernel.load()
        kernel.run("import multiprocessing\nmultiprocessing.Pool(1).apply(lambda: tool._level)")
        assert re.findall(r"their own (.*?): ", str(kernel.not_sent())) == ["tool._level"]
