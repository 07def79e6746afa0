"""`mpnb export`: what it writes, what it refuses, and that the script does what the notebook did."""

import json

import pytest

from mpnb import cli
from tests.commands import SPAWN, notebook_text
from tests.kernel import posix_only


@pytest.fixture
def export(console, capsys):
    """Returns the exit status, the script or None, and stderr."""

    def run(*cells, options=()):
        notebook = console.write("work.ipynb", notebook_text(*cells))
        status = cli.main(["export", str(notebook), *map(str, options)])
        script = console.work / "work.py"
        return (
            status,
            script.read_text("utf-8") if script.exists() else None,
            capsys.readouterr().err,
        )

    return run


def test_the_script_reads_like_the_notebook(export):
    status, script, err = export(
        {"cell_type": "markdown", "source": '# Title\n\ncoding: rot13 """\x0cprint(1)'},
        "%load_ext mpnb\n%load_ext autoreload\n%config Mpnb.stall_after = 2 * 60",
        "from __future__ import annotations\n# Kept.\nfor n in 1, 2:\n    !echo 'é' {n}",
        '%%time\ntext = """a\nb"""',
        {"source": "input()", "metadata": {"tags": ["skip-execution"]}},
    )
    assert status == 0 and "cell 2: `%load_ext autoreload` is now a comment" in err
    assert list(filter(None, script.splitlines()))[3:] == [
        "from __future__ import annotations",
        "import mpnb",
        "# # Title",
        "#",
        '# coding: rot13 """',
        "# print(1)",
        "mpnb.script.cell(2)",
        "mpnb.enable()",
        "# %load_ext autoreload",
        "mpnb.enable(stall_after=2 * 60)",
        "mpnb.script.cell(3)",
        "# Kept.",
        "for n in 1, 2:",
        "    mpnb.script.shell(\"echo 'é' {n}\")",
        "mpnb.script.cell(4)",
        "with mpnb.script.time():",
        '    text = """a',
        'b"""',
        "# input()",
    ]


def test_magics_keep_their_effect(export, console):
    status, _, err = export(
        SPAWN
        + "import asyncio, multiprocessing as mp, os\nfolder = 'sub folder'\nos.mkdir(folder)",
        "%cd -q {folder}\n%env STAGE=one two",
        "%%writefile rates.py\nRATE = 1",
        "%%writefile -a rates.py\nNOTE = '\\\\'",
        "import rates\npool = mp.Pool(1)\nprint(pool.apply(lambda: (rates.RATE, rates.NOTE)))",
        "rates.RATE = 2\n%env STAGE three",
        "print(pool.apply(lambda: (rates.RATE, os.environ['STAGE'], os.path.basename(os.getcwd()))))",
        "%%spawn_safe prepared --setup\n%env STAGE=four\nborn_in = await asyncio.sleep(0, os.getpid())",
        "import prepared\nprint(pool.apply(lambda: prepared.born_in == os.getpid()))",
        "%%single_process\nprint(pool.apply(os.getpid) == os.getpid())",
        "def echo(word):\n    lines = !echo $word\n    return lines[0]\nprint(pool.apply(echo, ['hi']))",
        "task = asyncio.create_task(asyncio.sleep(0, 5))",
        "got: int = await task\nasync with asyncio.Lock():\n    def later(): return got",
        "print(pool.apply(later), later.__qualname__, pool.apply(os.getpid) == os.getpid())",
        "%%capture kept\n%%time\ntotal = %time 1 + 2\n%timeit -n1 -r1 print('once')",
        "total, kept.stdout.count('Wall time'), kept.stdout.count('once')",
        "total;",
        {"source": "[][0]", "metadata": {"tags": ["raises-exception"]}},
        "%mpnb method\n%unload_ext mpnb",
    )
    assert (status, err) == (0, "")
    done = console.python("work.py")
    assert done.stdout.splitlines() == [
        "env: STAGE=one two",
        "Writing rates.py",
        "Appending to rates.py",
        "(1, '\\\\')",
        "env: STAGE=three",
        "(2, 'one two', 'sub folder')",
        "env: STAGE=four",
        "True",
        "True",
        "hi",
        "5 later False",
        "(3, 2, 1)",
        "spawn",
    ]
    assert done.stderr.startswith("Traceback") and done.stderr.endswith("index out of range\n")


@posix_only
def test_figures_close_with_their_cell_and_bash_runs(export, console):
    export(
        "%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1])",
        "plt.plot([2])\nprint(len(plt.gca().lines))\nplt.show()",
        "%%bash\necho $((1 + 2))",
    )
    done = console.python("work.py")
    assert [line for line in done.stdout.splitlines() if "Figure" not in line] == ["1", "3"]
    assert not done.stderr


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("%%javascript\nalert(1)", "`%%javascript` needs IPython"),
        ("x = 1\nif x:\n    %store x", "`%store` needs IPython"),
        ("%load_ext sql", "`%load_ext sql` needs IPython"),
        ("%mpnb debug", "needs IPython's debugger"),
        ("%config Mpnb.stall = 3", "Did you mean 'stall_after'?"),
        ("%cd -b home", "the option -b"),
        ("len?", "`len?` needs IPython"),
        ("print(Out[1], _)", "`Out` exists only in IPython"),
        ("get_ipython().run_cell('1')", "`get_ipython` exists only in IPython"),
        ("def f(:", "it is not valid Python"),
        ("return 1", "it is not valid Python"),
        ("from os import *\nawait f()", "`import *`"),
        ("%%time\n%%spawn_safe\nx = 1", "must be the first line"),
        ("%%spawn_safe --stup\nx = 1", "--stup is not an option"),
        ("%%checkpoint a b\n1", "Write %%checkpoint FILE"),
        ("%%background\n%%checkpoint a --kep\n1", "cannot take --kep"),
        ("%%background a.b\n1", "not a variable's name"),
        ("%%spawn_safe\n%%background\n1", "cannot go with"),
        ("%%checkpoint a\n%%background\n%%checkpoint b\n1", "only one"),
        ("%%background\n%%time\n%%checkpoint a\n1", "must be next to"),
        ("%%background\nreturn 1", "it is not valid Python"),
        ("%%background\nprint(Out)", "`Out` exists only in IPython"),
        ("%autoreload 2\nopen('lib.py', 'w')", "importlib.reload"),
    ],
)
def test_what_cannot_be_carried_over_names_its_cell(export, cell, said):
    status, script, err = export({"cell_type": "markdown", "source": "Text"}, "1", cell, "%who")
    assert (status, script) == (1, None)
    assert said in "".join(line for line in err.splitlines() if ": cell 3: " in line)
    assert "cell 4: `%who`" in err


def test_code_that_asks_whether_it_is_in_a_notebook_is_kept(export):
    asks = "try:\n    get_ipython()\nexcept NameError:\n    pass"
    assert export(asks, "if 'get_ipython' in globals():\n    get_ipython().kernel")[0] == 0


def test_it_overwrites_only_what_it_was_told_to(export, console):
    mine = console.write("work.py", "mine")
    status, script, err = export("x = 1")
    assert (status, script) == (2, "mine") and "name it with -o" in err
    assert export("x = 1", options=["-o", console.work / "work.ipynb"])[0] == 2
    assert json.loads((console.work / "work.ipynb").read_text())["cells"]
    assert "would hide" in export("import work", options=["-o", mine])[2]
    assert "cannot be written" in export("x = 1", options=["-o", console.work / "no" / "a.py"])[2]
    status, script, _ = export("x = 1", options=["-o", mine])
    assert status == 0 and script.endswith("mpnb.enable()\n\n\nmpnb.script.cell(1)\nx = 1\n")


def test_version_3_is_upgraded(console, capfd):
    cells = [
        {"cell_type": "heading", "level": 2, "source": ["Old"]},
        {"cell_type": "code", "input": ["a = 1", "b = 2"], "outputs": "damaged"},
    ]
    path = console.write("old.ipynb", json.dumps({"nbformat": 3, "worksheets": [{"cells": cells}]}))
    assert cli.main(["export", str(path), "-o", "-"]) == 0
    out, err = capfd.readouterr()
    assert out.endswith("# ## Old\n\nmpnb.script.cell(2)\na = 1\nb = 2\n") and not err


def test_a_top_level_global_statement_is_dropped(export):
    status, script, _ = export("total = 1", "global total\ntotal += 1\ndef f():\n    global total")
    assert status == 0 and script.count("global total") == 1
    compile(script, "work.py", "exec")


def test_a_late_future_import_may_not_change_earlier_cells(export):
    status, script, err = export("def f(x: int): pass", "from __future__ import annotations")
    assert status and not script and "annotations of cell 1" in err
