"""Background cells, checkpoints and clusters, in an exported script and under the other commands."""

import contextlib
import pickle
import sqlite3
import textwrap

import pytest

from mpnb import cli
from mpnb.cli import demo
from mpnb.cli.check.findings import Report
from mpnb.cli.check.running import run_cells
from mpnb.cli.reading import Cell
from tests.commands import SPAWN, notebook_text
from tests.kernel import TIMEOUT

SETUP = SPAWN + "import asyncio, multiprocessing as mp, os, time"
AFTER_GO = "%%background\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"
GO = "open('go', 'w').close()"
SWEEP = "with mp.Pool(1) as pool:\n    got = pool.map(abs, [-1, -2])"


def run(way, console, *cells, status=0):
    notebook = console.write("work.ipynb", notebook_text(SETUP, *cells))
    if way == "run":
        return console.mpnb("run", notebook, status=status)
    assert cli.main(["export", str(notebook)]) == 0
    return console.python("work.py", status=status)


def test_an_exported_script_runs_a_cell_on_a_cluster(console):
    pytest.importorskip("distributed")
    client = "from distributed import Client\nclient = Client(n_workers=1, processes=False, dashboard_address=None)"
    show = "import mpnb\nprint(got, all(w['host'] for w in mpnb.status()['workers']))"
    done = run("export", console, client, f"%%cluster client\n{SWEEP}", show)
    assert done.stdout == "[1, 2] True\n"


def test_an_exported_script_does_what_the_magics_did(console):
    body = r"""
        from __future__ import annotations
        seen.append(await asyncio.sleep(0, '''a\tb\"\"\"'''))
        echoed: Unknown = os.getpid()
        lines = !echo {word}
        display(lines[0])
    """
    done = run(
        "export",
        console,
        "name, word, seen = 'spawn_safe', 'hello', []",
        f"%%checkpoint {{name}}.mpnb\n%%background seen{textwrap.dedent(body)}{SWEEP}",
        "%mpnb wait\nprint(seen, got, echoed == os.getpid())",
        "%%background\n%%single_process\nhere = os.getpid()",
        "print(here == os.getpid())",
        f"%%checkpoint spawn_safe.mpnb\n{SWEEP}",
    )
    printed = [line for line in done.stdout.splitlines() if "in the background" not in line]
    assert printed == ["hello", repr(['a\tb"""']) + " [1, 2] False", "True"]
    assert done.stderr.endswith("mpnb: spawn_safe.mpnb: restored 2 items.\n")


@pytest.mark.parametrize("way", ["export", "run"])
def test_the_end_waits_for_every_background_cell_and_fails_with_one(way, console):
    failing = AFTER_GO + "print('ran')\n1 / 0"
    done = run(way, console, failing, failing, GO, status=1)
    assert done.stdout.count("ran\n") == 2
    assert "a background cell failed: ZeroDivisionError" in done.stderr


@pytest.mark.parametrize("way", ["export", "run"])
def test_an_error_stops_background_cells_and_commits_its_checkpoint(way, console):
    cells = AFTER_GO + "late = 1", f"%%checkpoint a.mpnb\n{SWEEP}\nlate"
    done = run(way, console, *cells, status=1)
    assert "has not yet returned `late`" in done.stderr
    assert "ended before background cell 2" in done.stderr
    with contextlib.closing(sqlite3.connect(console.work / "a.mpnb")) as database:
        rows = database.execute("SELECT results FROM results").fetchall()
    assert sorted(each for (row,) in rows for each in pickle.loads(row)) == [1, 2]


def test_a_demo_shows_background_output_once(tmp_path, monkeypatch, capsys):
    cells = "%load_ext mpnb", SETUP, AFTER_GO + "print(6 * 7)", GO + "\n%mpnb wait"
    path = tmp_path / "shown.ipynb"
    unawaited = "os.remove('go')", AFTER_GO + "print(6 * 9)", GO
    path.write_text(notebook_text(*cells, *unawaited))
    monkeypatch.setattr(demo, "examples", lambda: {"shown": path})
    assert cli.main(["demo", "shown"]) == 0
    out = capsys.readouterr().out
    assert [out.count(text) for text in ("42\n", "54\n", "Running in the background")] == [1, 1, 2]


def test_check_run_names_the_background_cell_that_failed(tmp_path):
    sources = "%load_ext mpnb", "%%background\n1 / 0", "%%background\npass"
    report = Report("work.ipynb")
    run_cells([Cell(*each) for each in enumerate(sources, 1)], tmp_path, TIMEOUT, report)
    assert [(each.cell, each.code) for each in report.findings] == [(2, "cell_failed")]
