"""What counts as a change between runs, and what does not."""

import textwrap

import pytest

from tests.commands import Console
from tests.kernel import PRELUDE, Kernel, needs_torch

HELPERS = """
import inner
RATE = 2
STARTED = __import__("time").time()
def scale(n):
    return RATE * n + inner.offset()
"""
NOTEBOOK = '''
import dataclasses, enum, functools, math, re, collections, typing
from random import random
import numpy as np, pandas as pd
import helpers
SCALE, WORDS = 3, {"a", "b", "c", "d", "e"}
LENGTHS = {word: len(word) for word in WORDS}
TABLE = np.arange(6.0).reshape(2, 3)
FRAME = pd.DataFrame({"x": [1, 2], "name": ["p", "q"]})
PATTERN, LOCK = re.compile("a+"), threading.Lock()
os.environ["MODE"] = "fast"
class Color(enum.Enum):
    RED = 1
class Pair(typing.NamedTuple):
    left: int
    right: int = 5
@dataclasses.dataclass
class Settings:
    """The settings."""
    depth: int = 4
    tags: set = dataclasses.field(default_factory=set)
    @property
    def twice(self):
        return 2 * self.depth
class Input:
    def __init__(self, n): self.n = n
    def get(self): return self(keep=True)
    @functools.cache
    def __call__(self, keep=False, drop=False): return self.n
def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper
@functools.lru_cache
def cached(n):
    return n + 10
@functools.singledispatch
def shown(n):
    return n
@logged
def helper(n):
    return shown(n) - 1
def set_up(value):
    global GIVEN, LIMIT
    GIVEN, LIMIT = value, float(LIMIT)
LIMIT = 9
def work(given):
    import lazy
    Path("ran").touch()
    n = given.get() + 0 * int(random())
    with LOCK:
        parts = SCALE, len(WORDS), sum(LENGTHS.values()), TABLE.sum(), FRAME.x.sum(), Color.RED.value, GIVEN
    extra = Settings().twice + Pair(1).right + cached(n) + helper(n) + helpers.scale(n) + lazy.LATE + round(math.pi)
    return Pair(n, int(sum(parts)) + extra + len(os.environ["MODE"]) + len(PATTERN.pattern))
def sweep(on_change="error"):
    Path("ran").unlink(missing_ok=True)
    with mpnb.checkpoint(FILE, on_change), mp.Pool(1, set_up, (7,)) as pool:
        return pool.map(work, [Input(1), Input(2)])
'''
MODULES = {
    "helpers.py": HELPERS,
    "inner.py": "def offset():\n    return 1\n",
    "lazy.py": "LATE = 1\n",
}


def start(kernel, file, notebook=NOTEBOOK, modules=MODULES):
    for name, text in modules.items():
        (kernel.folder / name).write_text(text)
    kernel.run(f"FILE = {str(file)!r}")
    kernel.run(notebook)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint that another kernel has made, and its results."""
    file = tmp_path_factory.mktemp("saved") / "sweep.mpnb"
    with Kernel() as kernel:
        kernel.run(PRELUDE)
        start(kernel, file)
        results = kernel.value("list(map(tuple, sweep()))")
        return file.read_bytes(), results


@pytest.fixture
def file(saved, tmp_path):
    (tmp_path / "sweep.mpnb").write_bytes(saved[0])
    return tmp_path / "sweep.mpnb"


def test_comments_lines_and_a_new_kernel_are_no_change(kernel, saved, file):
    notebook = NOTEBOOK.replace("    n = given", "    # Why.\n\n    n = given")
    notebook = notebook.replace("def helper(n):", 'def helper(n):\n    """Less one."""')
    modules = MODULES | {"helpers.py": "# Helpers.\n\n" + HELPERS}
    start(kernel, file, "unrelated = 1\n\n" + notebook.replace("The settings", "Other"), modules)
    kernel.run("cached(5), helper(5), FRAME.describe(), __import__('pickle').dumps(Input(1))")
    cell = kernel.run(
        "results = sweep()\nassert type(results[0]) is Pair and not Path('ran').exists()"
    )
    assert cell.output == "mpnb: sweep.mpnb: restored 2 items.\n"
    assert kernel.value("list(map(tuple, results))") == saved[1]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("SCALE, WORDS = 3,", "SCALE, WORDS = 3.0,", "SCALE"),
        ('"e"}', '"f"}', "LENGTHS, WORDS"),
        ("PATTERN, LOCK", "TABLE[1, 1] = 0\nPATTERN, LOCK", "TABLE"),
        ('"q"', '"r"', "FRAME"),
        ('"a+"', '"a*"', "PATTERN"),
        ('"fast"', '"slow"', "os.environ['MODE']"),
        ("RED = 1", "RED = 2", "Color"),
        ("right: int = 5", "right: int = 6", "Pair"),
        ("depth: int = 4", "depth: int = 5", "Settings"),
        ("2 * self.depth", "3 * self.depth", "Settings"),
        ("return self.n", "return -self.n", "Input"),
        ("n + 10", "n + 11", "cached"),
        ("(n) - 1", "(n) - 2", "helper"),
        ("keep=True", "drop=True", "Input"),
        ("LIMIT = 9", "LIMIT = 8", "LIMIT"),
        ("def set_up", "import lazy; lazy.LATE = 5\ndef set_up", "lazy.LATE"),
        ("return function(*args)", "return -function(*args)", "helper"),
        ("+ extra", "- extra", "work()"),
        ("(7,)", "(8,)", "the initializer"),
        ("def set_up", "helpers.RATE = 5\ndef set_up", "helpers.RATE"),
        ("def set_up", "round = math.floor\ndef set_up", "round"),
        ("return 1\n", "return 2\n", "module inner"),
        ("LATE = 1", "LATE = 2", "module lazy"),
    ],
)
def test_a_change_is_named_before_any_work(shared, saved, file, old, new, named):
    modules = {name: text.replace(old, new) for name, text in MODULES.items()}
    shared.run("""
        for name in "helpers", "inner", "lazy":
            sys.modules.pop(name, None)
        vars().pop("round", None)
        sys.dont_write_bytecode = True
        __import__("importlib").invalidate_caches()
    """)
    start(shared, file, NOTEBOOK.replace(old, new), modules)
    error = shared.fail("sweep()").error
    changed = error.partition("changed")[2].splitlines()[0].strip()
    assert changed.endswith(named) and changed.count(",") <= 1, error
    assert not (shared.folder / "ran").exists() and file.read_bytes() == saved[0]


def test_keep_and_restart(kernel, saved, file):
    start(kernel, file, NOTEBOOK.replace("SCALE, WORDS = 3,", "SCALE, WORDS = 4,"))
    assert "are kept. What has changed: SCALE" in kernel.run("kept = sweep('keep')").output
    assert kernel.value("list(map(tuple, kept))") == saved[1]
    kernel.run("""
        assert sweep() == sweep("restart") == kept and not Path("ran").exists()
        SCALE = 5
        assert [r.right for r in sweep("restart")] == [r.right + 2 for r in kept]
        assert sweep() != kept and not Path("ran").exists()
    """)


def test_a_global_that_is_rebound_inside_the_block_is_refused(shared, tmp_path):
    cell = shared.fail(f"""
        def scaled(n):
            return FACTOR * n
        with mpnb.checkpoint({str(tmp_path / "c")!r}, "keep"), Executor(1) as executor:
            for FACTOR in 1, 2:
                executor.submit(scaled, 1).result()
    """)
    assert "changed inside this checkpoint's block" in cell.error and "FACTOR" in cell.error


def test_results_from_workers_with_an_older_value_are_not_saved(shared, tmp_path):
    cell = shared.run(f"""
        factors = [1]
        def scaled(n):
            return factors[0] * n
        with mp.Pool(1) as pool:
            pool.map(scaled, [1])
            factors[0] = 2
            with mpnb.checkpoint({str(tmp_path / "c")!r}):
                pool.map(scaled, [5])
        with mpnb.checkpoint({str(tmp_path / "c")!r}), mp.Pool(1) as pool:
            assert pool.map(scaled, [5]) == [10]
    """)
    assert "older version of `factors`" in cell.output


def test_nor_are_those_of_an_older_initializer_or_module(any_kernel):
    any_kernel.run("""
        Path("edited.py").write_text("RATE = 1")
        BASE = 1
        def set_up():
            global START
            START = BASE
        def from_initializer(n):
            return START
        def from_module(n):
            import edited
            return edited.RATE
        pool = mp.Pool(1, set_up)
        pool.map(from_module, [0])
    """)
    for change, function in (
        ("Path('edited.py').write_text('RATE = 20')", "from_module"),
        ("BASE = 20", "from_initializer"),
    ):
        any_kernel.run(f"""
            {change}
            with mpnb.checkpoint("c"):
                assert pool.map({function}, [0]) == [1]
            with mpnb.checkpoint("c"), mp.Pool(1, set_up) as new:
                assert new.map({function}, [0]) == [20]
        """)


def test_a_change_in_place_between_submits_gives_no_stale_result(shared, tmp_path):
    cell = shared.run(f"""
        %%single_process
        settings = {{}}
        def rate(_):
            return settings["rate"]
        for rates in [1, 2], [1, 5]:
            with mpnb.checkpoint({str(tmp_path / "c")!r}), Executor(1) as executor:
                for settings["rate"] in rates:
                    assert executor.submit(rate, 0).result() == settings["rate"]
    """)
    assert "`settings` was changed in place" in cell.output


def test_a_script_resumes_what_a_kernel_saved(saved, file):
    one_line = NOTEBOOK.replace("    with LOCK:\n        parts", "    with LOCK: parts")
    with Console() as console:
        for name, text in MODULES.items():
            console.write(name, text)
        console.write(
            "script.py", f"{PRELUDE}\nmpnb.enable()\nFILE = {str(file)!r}\n{one_line}\nsweep()"
        )
        assert "restored 2 items" in console.python("script.py").stderr


def test_a_change_that_only_a_late_input_shows_restarts_the_whole_job(shared, tmp_path):
    for step, restored in (1, 0), (2, 0), (2, 4):
        shared.run(f"""
            class Late:
                def __int__(self): return {step}
            with mpnb.checkpoint({str(tmp_path / "c")!r}, "restart"), mp.Pool(1) as pool:
                assert pool.map(int, [7, 8, 9, Late()], 1) == [7, 8, 9, {step}]
            assert mpnb.status()["jobs"][-1]["restored"] == {restored}
        """)


def test_a_global_that_cannot_be_compared_is_told_of(shared, tmp_path):
    cell = shared.run(f"""
        database = __import__("sqlite3").connect("data.db")
        def ask(n):
            return database.execute("SELECT ?", [n]).fetchone()[0]
        for _ in range(2):
            with mpnb.checkpoint({str(tmp_path / "c")!r}), mp.Pool(1) as pool:
                assert pool.map(ask, [5]) == [5]
        database.close()
    """)
    assert "ask uses database (sqlite3.Connection), which cannot be compared" in cell.output


VALUES = """
import collections, datetime, decimal, fractions, functools
import numpy as np, pandas as pd
class Node:
    def __init__(self, label): self.label, self.links = label, []
def ring(*labels):
    nodes = [Node(label) for label in labels]
    for node, other in zip(nodes, nodes[1:] + nodes[:1]):
        node.links.append(other)
    return nodes[0]
def in_blocks():
    frame = pd.DataFrame({"a": [1, 2]})
    frame["b"] = [3, 4]
    return frame
words = set("abcdefghij")
# The values of a row are equal, and no two rows are.
ROWS = [
    [1], [1.0], [True], ["1"], [b"1"], [(1,)], [[1]], [None], [0.0], [-0.0], [float("nan")], [10**5000], [np.int64(1)],
    ["x" * 1000], ["x" * 1001], ["1, 2"], [(1, 2)], ["\\ud800"],
    [words, set(sorted(words))], [frozenset(words)], [{word: 1 for word in words}, dict.fromkeys(sorted(words), 1)],
    [collections.OrderedDict(a=1, b=2)], [collections.OrderedDict(b=2, a=1)], [collections.Counter("ab"), collections.Counter("ba")],
    [[[0]] * 2, [[0], [0]]], [np.arange(4), np.arange(8)[::2] // 2], [np.arange(4.0)], [np.arange(4).reshape(2, 2), np.asfortranarray(np.arange(4).reshape(2, 2))],
    [np.array(["a", None])], [np.array(["a", "b"])], [np.zeros(0)], [np.ma.array([1, 2], mask=[0, 1])], [np.ma.array([1, 2], mask=[1, 0])],
    [pd.DataFrame({"a": [1, 2], "b": [3, 4]}), in_blocks()], [pd.DataFrame({"b": [1, 2], "a": [3, 4]})], [pd.DataFrame({"a": [1, 2]}, index=[5, 6])],
    [pd.Series(["p", "q"]), pd.Series(["o", "p", "q"])[1:].reset_index(drop=True)], [pd.Series(["p", "q"], dtype="category")], [pd.Series([1, None], dtype="Int64")], [pd.Series([2, None], dtype="Int64")],
    [pd.Series(pd.date_range("2020", periods=2, tz="UTC"))], [pd.Series(pd.date_range("2020", periods=2))], [pd.MultiIndex.from_tuples([(1, "a")])],
    [ring(1, 2), ring(1, 2)], [ring(1, 2, 1, 2)], [ring(2, 1)], [Path("a")], [range(3)], [datetime.date(2020, 1, 1)], [decimal.Decimal("1.5")], [fractions.Fraction(3, 2)],
    [lambda x: x + 1], [lambda x: x + 2], [np.sin], [np.cos], [functools.partial(max, 1)], [np.random.default_rng(0)], [np.random.default_rng(1)],
]
"""
TENSORS = """
import torch
def layer(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(2, 2)
ROWS = [
    [torch.arange(4), torch.arange(8)[::2] // 2, torch.arange(9)[:4]], [torch.arange(4.0)], [torch.ones(2, dtype=torch.bfloat16)],
    [torch.tensor(1)], [torch.zeros(0)], [torch.eye(2).to_sparse()], [torch.eye(2), torch.eye(2).t()], [layer(0), layer(0)], [layer(1)],
]
"""


@pytest.mark.parametrize(
    "values", [VALUES, pytest.param(TENSORS, marks=needs_torch)], ids=["values", "tensors"]
)
def test_equal_inputs_are_recognised_in_a_new_kernel_and_no_others(tmp_path, values):
    found = []
    for seed, column in ("1", 0), ("2", -1):
        with Kernel(env={"PYTHONHASHSEED": seed}) as kernel:
            kernel.run(PRELUDE + textwrap.dedent(values))
            cell = kernel.run(f"""
                def mark(value):
                    return os.urandom(8)
                marks = []
                with mp.Pool(1) as pool:
                    for row in ROWS:  # A block for each, or equal inputs would count as replicates.
                        with mpnb.checkpoint({str(tmp_path / "c")!r}):
                            marks.append(pool.apply(mark, [row[{column}]]))
            """)
            assert "not saved" not in cell.output
            found.append(kernel.value("marks"))
    differing = [n for n, pair in enumerate(zip(*found, strict=True)) if pair[0] != pair[1]]
    assert not differing and len(set(found[0])) == len(found[0])
