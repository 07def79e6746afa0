"""The exit handler of a library that was imported ahead runs in the workers that need it."""

import textwrap

import pytest

from tests.kernel import PRELUDE, Kernel, linux_only
from tests.start.test_reuse import START

HEADER = """
import atexit, functools, os, shutil, tempfile, weakref
OUT = "out.txt"
def write(rows):
    with open(OUT, "a") as file:
        file.write("".join(rows) + ";")
"""
# Ways in which a library keeps rows until its process ends. Each has a function `log`.
KEEPERS = {
    "variable": """
        _text = ""
        def log(row):
            global _text
            _text += row
        atexit.register(lambda: write(_text))
    """,
    "helper": """
        _tables = {"main": []}
        log = lambda row: _tables["main"].append(row)
        def _flush(): write(_tables["main"])
        atexit.register(lambda: _flush())
    """,
    "list": "_rows = []\ndef log(row): _rows.append(row)\natexit.register(lambda: write(_rows))",
    "argument": "_rows = []\nlog = _rows.append\natexit.register(write, rows=_rows)",
    "partial": "_rows = []\nlog = _rows.append\natexit.register(functools.partial(write, _rows))",
    "finalizer": "_rows = []\nlog = _rows.append\nweakref.finalize(write, write, _rows)",
    "method": """
        class Client:
            def __init__(self): self.rows, self.cache = [], {}
            def flush(self): write(self.rows)
            def close(self): self.flush()
        _client = Client()
        log = lambda row: _client.rows.append(row)
        atexit.register(_client.close)
    """,
}
FINISHED = """
def finished(function):
    with Executor(1) as executor:
        return executor.submit(function).result()
"""


def install(kernel, **modules):
    kernel.install(**{name: HEADER + textwrap.dedent(text) for name, text in modules.items()})


def written(kernel, name="out.txt"):
    path = kernel.folder / name
    return path.read_text() if path.exists() else ""


def started(warm_start):
    kernel = Kernel()
    kernel.run(f"{PRELUDE}\n{FINISHED}")
    kernel.run(f"%config Mpnb.warm_start = {warm_start!r}")
    return kernel


@pytest.fixture(params=[True, "spares"], ids=["default", "spares"])
def kernel(request):
    with started(request.param) as kernel:
        yield kernel


def test_a_handler_runs_once_for_a_worker_that_left_it_something(kernel):
    install(kernel, **KEEPERS)
    kernel.run(f"import {', '.join(KEEPERS)}")
    expected = ""
    for name in KEEPERS:
        kernel.wait_until_warm()
        kernel.run(f"finished(lambda: {name}.log({name!r}))")
        expected += f"{name};"
        assert written(kernel) == expected


def test_it_has_the_notebooks_settings_and_not_its_rows(kernel):
    install(kernel, tracker=KEEPERS["list"])
    kernel.run("import tracker\ntracker.OUT = 'chosen.txt'\ntracker.log('kernel')")
    kernel.wait_until_warm()
    kernel.run("finished(lambda: tracker.OUT), finished(lambda: tracker.log('worker'))")
    assert (written(kernel), written(kernel, "chosen.txt")) == ("", "worker;")


@pytest.mark.parametrize("keeper", ["helper", "variable"])
def test_it_is_kept_from_rows_that_came_from_the_notebook_and_says_so(kernel, keeper):
    install(kernel, tracker=KEEPERS[keeper])
    kernel.run("import tracker\ntracker.log('kernel')")
    kernel.wait_until_warm()
    assert kernel.run("finished(lambda: tracker.OUT);").output == ""
    output = kernel.run("finished(lambda: tracker.log('worker'))").output
    assert "exit handler of tracker was stopped" in output and written(kernel) == ""


def test_a_copy_of_what_it_had_is_nothing_new(kernel):
    install(kernel, tracker=KEEPERS["method"])
    kernel.run("from tracker import _client as client")
    kernel.wait_until_warm()
    cell = kernel.run("finished(lambda: setattr(client, 'rows', client.rows.copy()))")
    assert (cell.output, written(kernel)) == ("", "")


def test_it_runs_for_a_library_that_another_imports_lazily(kernel):
    lazy = "def log(row):\n    import tracker\n    tracker.log(row)"
    install(kernel, tracker=KEEPERS["method"], front=lazy)
    kernel.run("import front")
    kernel.wait_until_warm()
    kernel.run("finished(lambda: front.log('a')), finished(lambda: front.log('b'))")
    assert written(kernel) == "a;b;"


def test_one_that_is_unregistered_does_not_run(kernel):
    unregistered = KEEPERS["argument"] + "\natexit.unregister(write)"
    install(kernel, by_task=KEEPERS["argument"], by_import=unregistered)
    kernel.run("import atexit, by_task, by_import")
    kernel.wait_until_warm()
    kernel.run(
        "finished(lambda: [by_task.log('a'), by_import.log('b'), atexit.unregister(by_task.write)])"
    )
    assert written(kernel) == ""


def test_a_process_is_used_again_until_the_handler_has_run():
    with started("spares") as kernel:
        install(kernel, tracker=KEEPERS["method"])
        kernel.run(f"import tracker\n{START}")
        kernel.wait_until_warm()
        assert kernel.value("is_kept(in_a_worker(lambda: tracker._client.cache.update(a=1))[0])")
        assert not kernel.value("is_kept(in_a_worker(lambda: tracker.log('a'))[0])")
        assert written(kernel) == "a;"


REMOVAL = "shutil.rmtree(FOLDER, ignore_errors=True)"
SCRATCH = f"""
made = []
def put():
    global FOLDER
    FOLDER = FOLDER or os.path.abspath(tempfile.mkdtemp(prefix="scratch", dir="."))
    made.append(os.path.join(FOLDER, "part"))
    open(made[-1], "w").close()
atexit.register(lambda: made and {REMOVAL})
"""


def test_it_removes_the_workers_own_folder_and_not_the_notebooks(kernel):
    install(kernel, scratch=f"FOLDER = None\n{SCRATCH}\ndef use(x):\n    global FOLDER; FOLDER = x")
    kernel.run("import scratch")
    kernel.wait_until_warm()
    assert kernel.run("finished(scratch.put)").output == ""
    assert not list(kernel.folder.glob("scratch*"))
    kernel.run("os.mkdir('mine')\nscratch.use('mine')")
    kernel.wait_until_warm()
    assert "exit handler of scratch was stopped" in kernel.run("finished(scratch.put)").output
    assert (kernel.folder / "mine" / "part").exists()


@linux_only
@pytest.mark.parametrize(
    "removal", [REMOVAL, "os.system(f'rm -r {FOLDER}')", "shutil.rmtree(FOLDER.encode())"]
)
def test_it_leaves_the_folder_that_a_templates_workers_share_and_says_so(removal):
    scratch = "from base import *" + SCRATCH.replace(REMOVAL, removal)
    with started(True) as kernel:
        install(kernel, base="FOLDER = tempfile.mkdtemp()", scratch=scratch)
        kernel.run("import scratch")
        kernel.wait_until_warm()
        assert "exit handler of scratch was stopped" in kernel.run("finished(scratch.put)").output
        kernel.run("finished(scratch.put)")


@linux_only
def test_it_leaves_a_shared_folder_of_another_module_though_a_task_names_it():
    sweeper = "noted = []\natexit.register(lambda: [shutil.rmtree(path) for path in noted])"
    with started(True) as kernel:
        install(kernel, base="_FOLDER = tempfile.mkdtemp()", sweeper=sweeper)
        kernel.run("import base, sweeper, tempfile")
        kernel.wait_until_warm()
        output = kernel.run("finished(lambda: sweeper.noted.append(base._FOLDER))").output
        assert kernel.value("finished(lambda: os.path.isdir(base._FOLDER))")
        assert "exit handler of sweeper was stopped" in output
        kernel.run("""
            def note_one_inside():
                sweeper.noted.append(own := tempfile.mkdtemp(dir=base._FOLDER))
                return own
            assert not os.path.exists(finished(note_one_inside))
        """)


def test_it_may_write_a_new_file_and_rename_it(kernel):
    atomic = """
        rows = []
        @atexit.register
        def save():
            with open("new.txt", "w") as file: file.writelines(rows)
            os.replace("new.txt", OUT)
    """
    install(kernel, tracker=atomic)
    kernel.run("import tracker")
    kernel.wait_until_warm()
    assert kernel.run("finished(lambda: tracker.rows.append('a'))").output == ""
    assert written(kernel) == "a"
