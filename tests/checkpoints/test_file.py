"""The file is the user's data: it keeps opening, and nothing else is ever taken for one."""

import contextlib
import pickle
import re
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

from mpnb.checkpoints import arguments
from tests.kernel import PRELUDE, Kernel
from tests.manual import page

VERSION_1 = Path(__file__).with_name("version_1.mpnb")
# What made that file, under Python 3.11. Never change either.
SWEEP_OF_VERSION_1 = """
    import functools
    import numpy as np
    SCALE = 2
    class Result:
        def __init__(self, value): self.value = value
    def work(given, note=""):
        Path("ran").touch()
        return Result(f"{SCALE} {type(given).__name__}{note}")
    INPUTS = [1, 1, "a", 2.5, (1, "b"), {"x": {1, 2}}, np.arange(3.0), Result(None)]
    with mpnb.checkpoint("old.mpnb", ON_CHANGE), mp.Pool(1) as pool:
        results = pool.map(work, INPUTS) + pool.map(functools.partial(work, note="!"), [1])
"""
RESULTS = ["int", "int", "str", "float", "tuple", "dict", "ndarray", "Result", "int!"]


def test_version_1_opens(kernel):
    shutil.copy(VERSION_1, kernel.folder / "old.mpnb")
    kernel.run(f"ON_CHANGE = {'error' if sys.version_info[:2] == (3, 11) else 'keep'!r}")
    kernel.run(SWEEP_OF_VERSION_1)
    assert kernel.value("[r.value for r in results]") == [f"2 {name}" for name in RESULTS]
    assert not (kernel.folder / "ran").exists()


def test_the_manual_reads_a_checkpoint_without_mpnb(shared, tmp_path, monkeypatch):
    shared.run(f"""
        import numpy as np
        def simulate(n):
            return np.full(300_000, n)
        with mpnb.checkpoint({str(tmp_path / "sweep.mpnb")!r}), mp.Pool(2) as pool:
            pool.map(simulate, range(3))
    """)
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.mpnb"]
    assert (tmp_path / "sweep.mpnb").read_bytes().count(b"mpnb") == 1  # In SQLite's header.
    [code] = [
        c for c in re.findall(r"(?s)```python\n(.*?)```", page("checkpoints.md")) if "sqlite3" in c
    ]
    monkeypatch.chdir(tmp_path)
    exec(code, namespace := {})
    assert {key: value[-1] for key, value in namespace["saved"].items()} == {0: 0, 1: 1, 2: 2}


def database(path, *statements):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        for statement in statements:
            connection.execute(statement)


def later_version(path):
    shutil.copy(VERSION_1, path)
    database(path, "PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: path.write_text("a,b\n1,2\n"), "is not a checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps(list(range(500)))), "is not a checkpoint"),
        (
            lambda path: database(path, "PRAGMA journal_mode = WAL", "CREATE TABLE results (x)"),
            "is not a checkpoint",
        ),
        (later_version, "from a later version"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:5000]), "is damaged"),
    ],
    ids=["text", "pickle", "database", "later", "cut short"],
)
def test_another_file_is_refused_and_not_touched(shared, tmp_path, make, complaint):
    make(path := tmp_path / "file")
    before = path.read_bytes(), path.stat().st_mtime_ns
    error = shared.fail(f"with mpnb.checkpoint({str(path)!r}, 'restart'): pass").error
    assert complaint in error and str(path) in error
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    assert list(tmp_path.iterdir()) == [path]


def test_bad_arguments(shared):
    assert "on_change must be" in shared.fail("mpnb.checkpoint('c', 'ignore')").error
    assert "FileNotFoundError" in shared.fail("with mpnb.checkpoint('no/such/c'): pass").error
    assert "Write %%checkpoint FILE" in shared.fail("%%checkpoint\npass").error


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a.mpnb", ("a.mpnb", "error")),
        ("--keep 'my runs/é.db'  # why", ("my runs/é.db", "keep")),
        (r"C:\runs\a#1 --restart", (r"C:\runs\a#1", "restart")),
        ("a b", None),
        ("a --keep --restart", None),
        ("a --kep", None),
    ],
)
def test_the_magics_line(line, expected):
    with contextlib.nullcontext() if expected else pytest.raises(ValueError, match="FILE"):
        assert arguments.parse(line) == expected


SHARED_SWEEP = """
    def work(n):
        time.sleep(0.002)
        return SCALE * n
    def sweep(inputs, on_change="error", between=lambda: None):
        with mpnb.checkpoint(FILE, on_change), mp.Pool(1) as pool:
            first = pool.map(work, inputs[:1])
            between()
            return first + pool.map(work, inputs[1:], 5)
"""


def test_two_kernels_share_a_file(tmp_path):
    with Kernel() as one, Kernel() as other:
        for kernel in one, other:
            kernel.run(f"{PRELUDE}\nFILE, SCALE = {str(tmp_path / 'c')!r}, 2")
            kernel.run(SHARED_SWEEP)
        cells = one.start("sweep(range(400))"), other.start("sweep(range(600, 200, -1))")
        assert not one.finish(cells[0]).error and not other.finish(cells[1]).error
        assert (
            "restored 601" in one.run("assert sweep(range(601)) == list(range(0, 1202, 2))").output
        )

        # One starts again with other code, while the other is still running the old.
        late = one.start(
            "sweep(range(700, 710), between=lambda: (Path('waits').touch(), until(Path('go').exists)))"
        )
        one.wait_for_file("waits")
        other.run("SCALE = 3\nsweep([0, 1], 'restart')")
        (one.folder / "go").touch()
        assert "another run has changed the code" in one.finish(late).output
        other.run("assert sweep(range(700, 710)) == list(range(2100, 2130, 3))")
