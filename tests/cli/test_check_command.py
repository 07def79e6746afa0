"""`mpnb check` on real files: reading, output, exit status, and `--run`."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import mpnb.cli.check
from mpnb.cli.reading import MAX_MEGABYTES
from tests.kernel import running, wait_until

DEFINE = "import multiprocessing as mp\n\ndef carré(x):\n    return x * x"
USE = "!echo hello\nwith mp.Pool(1) as pool:\n    squares = pool.map(carré, [1, 2])"
RECORD_PIDS = """
import multiprocessing as mp, os, pathlib, subprocess, sys, time
worker = mp.Process(target=time.sleep, args=(600,))
worker.start()
stray = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
pathlib.Path("pids.tmp").write_text(f"{os.getpid()} {worker.pid} {stray.pid}")
os.rename("pids.tmp", "pids")
time.sleep(0.5)
"""
TITLE = {"cell_type": "markdown", "metadata": {}, "source": "# Title"}


def code_cell(source, tags=(), outputs=()):
    cell = {"cell_type": "code", "execution_count": None, "metadata": {"tags": tags}}
    return cell | {"outputs": outputs, "source": source.splitlines(keepends=True)}


def notebook(*cells):
    cells = [code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    data = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    return json.dumps(data, indent=1, ensure_ascii=False)


def write(folder, *cells, name="analysis.ipynb"):
    (folder / name).write_text(notebook(*cells), encoding="utf-8")
    return folder / name


def survivors(folder):
    pids = map(int, (folder / "pids").read_text().split())
    return [pid for pid in pids if psutil.pid_exists(pid) and running(psutil.Process(pid))]


@pytest.fixture
def check(capsys):
    """Returns the exit status, stdout and stderr."""

    def run(*words):
        parser = argparse.ArgumentParser()
        mpnb.cli.check.add_arguments(parser)
        return mpnb.cli.check.run(parser.parse_args(map(str, words))), *capsys.readouterr()

    return run


@pytest.fixture
def findings(check):
    def run(*words):
        status, out, _ = check("--json", *words)
        [report] = json.loads(out)["notebooks"]
        assert report["error"] is None and status == bool(report["findings"])
        return report["findings"]

    return run


def places(found):
    return [(each["cell"], each["line"], each["code"]) for each in found]


def test_a_fine_notebook_gets_no_output(check, tmp_path):
    assert check(write(tmp_path, "%load_ext mpnb", "", DEFINE, USE)) == (0, "", "")


def test_text_gives_cell_line_platforms_and_fix(check, tmp_path):
    path = write(tmp_path, TITLE, DEFINE, USE, name="été 2024.ipynb")
    status, out, err = check(path)
    assert (status, err) == (1, "")
    assert out.splitlines() == [
        f"{path}: cell 3, line 3: the workers of `Pool.map` will not have `carré`, "
        "which is defined at cell 2, line 3 [needs_mpnb]",
        "  breaks on   Windows, macOS, Linux with Python 3.14",
        "  to fix it   run `%load_ext mpnb` in the first cell",
    ]


def saved_forms():
    text = notebook(DEFINE, "", USE)
    yield "BOM", text.encode("utf-8-sig")
    yield "UTF-16", text.encode("utf-16")
    yield "CRLF in the file", text.replace("\n", "\r\n").encode()
    yield "CRLF in the cells", text.replace("\\n", "\\r\\n").encode()
    bare = [{"cell_type": "code", "source": source} for source in (DEFINE, None, USE)]
    yield "no metadata", json.dumps({"nbformat": 4, "cells": bare}).encode()
    large = code_cell(DEFINE, outputs=[{"output_type": "stream", "text": "x" * 20_000_000}])
    yield "large output", notebook(large, "", USE).encode()


@pytest.mark.parametrize("content", [pytest.param(data, id=name) for name, data in saved_forms()])
def test_every_saved_form_reads_alike(findings, tmp_path, content):
    (tmp_path / "a.ipynb").write_bytes(content)
    assert places(findings(tmp_path / "a.ipynb")) == [(3, 3, "needs_mpnb")]


@pytest.mark.parametrize("version", [3, 4])
def test_what_nbformat_writes_is_read(findings, tmp_path, version):
    nbformat = pytest.importorskip("nbformat", exc_type=ImportError)  # It cannot load under Wine.
    nbformat.write(nbformat.reads(notebook(TITLE, DEFINE, USE), 4), tmp_path / "a.ipynb", version)
    assert places(findings(tmp_path / "a.ipynb")) == [(3, 3, "needs_mpnb")]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "the file is empty"),
        (b"import os\n", "not valid JSON (line 1, column 1)"),
        (b"\x89PNG\r\n\x1a\n", "not UTF-8"),
        (b"[1, 2]", "no nbformat version"),
        pytest.param(b"[" * 500_000, "too deeply nested", id="nested"),
        (b'{\n<<<<<<< HEAD\n"cells": []', "merge conflict"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b'{"nbformat": 2}', "nbformat 2 is not supported"),
        (b'{"nbformat": 4, "cells": 3}', "no list of cells"),
        (b'{"nbformat": 4, "cells": [null]}', "cell 1 has cell_type None"),
        (b'{"nbformat": 4, "cells": [{"cell_type": "Code"}]}', "cell 1 has cell_type 'Code'"),
        (b'{"nbformat": 4, "cells": [{"cell_type": "code", "source": [1]}]}', "is not text"),
        (b'{"nbformat": 4, "cells": [], "metadata": {"kernelspec": {"language": "R"}}}', "in R"),
        (b'{"nbformat": 3, "worksheets": [{"cells": [{"language": "julia"}]}]}', "in julia"),
    ],
)
def test_a_bad_file_gets_one_line(check, tmp_path, content, reason):
    (path := tmp_path / "a.ipynb").write_bytes(content)
    status, out, err = check(path)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(f"{path}: error: ") and reason in err


def test_an_oversized_file_is_told_the_limit(check, tmp_path):
    with open(path := tmp_path / "a.ipynb", "wb") as file:
        file.truncate(MAX_MEGABYTES * 1_000_000 + 1)
    status, _, err = check(path)
    path.unlink()
    assert status == 2 and f"limit of {MAX_MEGABYTES} MB" in err


def test_a_bad_file_does_not_stop_the_others(check, tmp_path):
    status, out, _ = check("--json", tmp_path / "missing.ipynb", write(tmp_path, DEFINE, USE))
    missing, broken = json.loads(out)["notebooks"]
    assert status == 2 and "No such file" in missing["error"]
    assert list(broken["findings"][0]) == ["cell", "line", "code", "message", "fix", "platforms"]


def test_folders_and_wildcards_skip_checkpoints(check, tmp_path):
    for folder in "deep", ".ipynb_checkpoints":
        (tmp_path / folder).mkdir()
        write(tmp_path / folder, "1")
    for argument in tmp_path, tmp_path / "*" / "*.ipynb":
        [report] = json.loads(check("--json", argument)[1])["notebooks"]
        assert Path(report["path"]).parent.name == "deep"


def test_a_syntax_error_is_a_note(check, tmp_path):
    status, out, err = check(write(tmp_path, "x = 1\ndef broken(:"))
    assert (status, out) == (0, "")
    assert "note: cell 1 was not checked" in err and "on line 2" in err


def test_the_command_line_survives_an_ascii_pipe(tmp_path):
    command = [sys.executable, "-m", "mpnb", "check", str(write(tmp_path, DEFINE, USE))]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, env=env, timeout=120)
    assert done.returncode == 1 and rb"`carr\xe9`" in done.stdout, done.stderr


def test_run_uses_spawn_and_the_notebooks_folder_and_changes_nothing(check, tmp_path):
    shown = code_cell("import os; os.fork(1)", tags=["raises-exception"])
    skipped = code_cell("1 / 0", tags=["skip-execution"])
    code = """
        import multiprocessing as mp, pathlib, sys
        pathlib.Path("seen.txt").write_text(f"{mp.get_start_method(allow_none=True)}")
        assert mp.get_context().get_start_method() == "spawn"
    """
    path = write(tmp_path, shown, skipped, code, RECORD_PIDS)
    before = path.read_bytes()
    assert check("--run", path) == (0, "", "")
    # Still unset, so the notebook's own `set_start_method` would not raise.
    assert (tmp_path / "seen.txt").read_text() == "None"
    assert path.read_bytes() == before and survivors(tmp_path) == []


def test_run_gives_the_cell_and_line_of_an_error_and_stops(findings, tmp_path):
    code = "\n\nx = 1\nraise KeyError('price')"
    path = write(tmp_path, TITLE, "", code, "open('later', 'w')")
    [found] = findings("--run", path)
    assert places([found]) == [(3, 4, "cell_failed")] and "KeyError: 'price'" in found["message"]
    assert not (tmp_path / "later").exists()


def test_run_makes_a_finding_of_a_stock_pool_that_hangs(findings, tmp_path):
    # The lost task is seen at once where workers write to the kernel's stderr.
    seconds = 15 if sys.platform == "win32" else 150
    *_, found = findings("--run", "--timeout", seconds, write(tmp_path, DEFINE, USE))
    assert (found["cell"], found["code"]) == (2, "hang")
    assert sys.platform == "win32" or (found["line"] == 3 and "`carré`" in found["message"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_run_names_the_line_of_a_hang_that_outlasts_one_interrupt(findings, tmp_path):
    cell = "import time\ntry: time.sleep(600)\nexcept KeyboardInterrupt: pass\ntime.sleep(600)"
    [found] = findings("--run", "--timeout", 5, write(tmp_path, cell))
    assert (found["code"], found["line"]) == ("hang", 4)


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)", "hang"),
        ("os._exit(1)", "kernel_died"),
    ],
)
def test_run_leaves_no_process_after_a_hang_or_a_crash(findings, tmp_path, ending, code):
    [found] = findings("--run", "--timeout", 5, write(tmp_path, RECORD_PIDS, ending))
    assert (found["cell"], found["code"]) == (2, code)
    assert survivors(tmp_path) == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot ask a process to terminate")
def test_run_cleans_up_when_it_is_terminated(tmp_path):
    path = write(tmp_path, RECORD_PIDS, "time.sleep(600)")
    with subprocess.Popen([sys.executable, "-m", "mpnb", "check", "--run", path]) as process:
        try:
            wait_until((tmp_path / "pids").exists, timeout=60)
        finally:
            process.terminate()
    assert process.returncode == 143 and survivors(tmp_path) == []


def test_run_is_silent_once_mpnb_is_loaded(check, tmp_path):
    path = write(tmp_path, "%load_ext mpnb", DEFINE, USE, "assert squares == [1, 4]")
    assert check("--run", path) == (0, "", "")


def test_run_adds_mpnbs_findings_at_the_cell_that_caused_them(findings, tmp_path):
    crash = """
        import mpnb, multiprocessing as mp, os
        with mp.Pool(1) as pool:
            try:
                pool.apply(os._exit, (77,))
            except mpnb.WorkerCrash:
                pass
    """
    [found] = findings("--run", write(tmp_path, "%load_ext mpnb", crash, "1"))
    assert (found["cell"], found["code"]) == (2, "worker_crash")
    assert "77" in found["message"] and found["fix"]


def test_run_confirms_what_cannot_cross_and_numbers_cells_as_the_check_does(findings, tmp_path):
    define = "import hashlib\nsalt = hashlib.md5()\ndef tag(_):\n    return salt.hexdigest()"
    use = "import multiprocessing as mp\nmp.Pool(1).map(tag, [1])"
    count = "assert len(In) - 1 == 6"
    path = write(tmp_path, TITLE, "%load_ext mpnb", "", define, TITLE, count, use)
    found = findings("--run", path)
    assert places(found)[:2] == [(4, 4, "cannot_cross"), (7, 2, "cell_failed")]
    assert "salt" in found[1]["message"] and "%%spawn_safe" in found[1]["fix"]
