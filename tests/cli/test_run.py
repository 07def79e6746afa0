"""`mpnb run`, and `mpnb.enable` in a script."""

import os
import signal

import pytest

from mpnb import cli
from tests.commands import SPAWN, notebook_text
from tests.kernel import TIMEOUT, posix_only, wait_until

JOB = """
import multiprocessing, sys, beside
print("top level", __name__, sys.argv[1:], beside.NAME)
words = sys.stdin.read().split()
def shout(index):
    if not index:
        print(("x" * 99 + "\\n") * 6000, end="")
    return words[index].upper()
pool = multiprocessing.Pool(1)
print(pool.map(shout, range(2)))
words.append("unseen")
pool.map(shout, [1])
multiprocessing.Process(target=lambda: print("never joined")).start()
sys.exit(7)
"""
STUCK = """
import collections, threading, time
from concurrent.futures import ProcessPoolExecutor
def import_late():
    threading.main_thread().join()
    collections.namedtuple("Late", "")
threading.Thread(target=import_late).start()
def stick():
    open("stuck", "w").close()
    time.sleep(3600)
ProcessPoolExecutor(1).submit(stick).result()
"""


def command_for(way, console, code):
    if way == "enable":
        return [console.write("jobs/job.py", f"import mpnb\nmpnb.enable()\n{SPAWN}{code}")]
    text = SPAWN + code if way == "py" else notebook_text(SPAWN, "%load_ext mpnb", code)
    return ["-m", "mpnb", "run", console.write(f"jobs/job.{way}", text)]


@pytest.mark.parametrize("way", ["enable", "py", "ipynb"])
def test_arguments_streams_and_status_are_the_scripts_own(way, console):
    console.write("jobs/beside.py", "NAME = 'beside'")
    command = command_for(way, console, JOB)
    done = console.python(*command, "--", "--help", "a b", typed="één two", status=7)
    assert done.stdout.splitlines() == [
        "top level __main__ ['--', '--help', 'a b'] beside",
        *["x" * 99] * 6000,
        "['ÉÉN', 'TWO']",
        "never joined",
    ]
    assert done.stderr.startswith("mpnb: stale_value: `words`") and done.stderr.count("\n") == 2


@posix_only
@pytest.mark.parametrize("way", ["enable", "py", "ipynb"])
def test_ctrl_c_ends_it_and_its_workers(way, console):
    process = console.start(*command_for(way, console, STUCK), start_new_session=True)
    wait_until((console.work / "stuck").exists, TIMEOUT)
    os.killpg(process.pid, signal.SIGINT)
    done = console.finish(process)
    assert (done.returncode, done.stdout) == (-signal.SIGINT, ""), done.stderr
    assert done.stderr.count("Traceback") == 1 and "KeyboardInterrupt" in done.stderr


def test_an_interrupt_that_was_only_shown_does_not_stop_the_work(console):
    code = """
import code, concurrent.futures, time
def finish():
    time.sleep(0.2)
    print("finished")
code.InteractiveInterpreter().runsource("raise KeyboardInterrupt")
concurrent.futures.ProcessPoolExecutor(1).submit(finish)
"""
    assert console.python(*command_for("enable", console, code)).stdout == "finished\n"


def test_a_crash_that_no_one_asked_about_is_reported(console):
    code = "import multiprocessing as mp, os\npool = mp.Pool(1)\npool.apply_async(os._exit, [77]).wait()"
    done = console.mpnb("run", console.write("job.py", SPAWN + code))
    assert not done.stdout and done.stderr.count("exit code 77") == 1


@pytest.mark.parametrize("code", ["def f():\n    1 / 0\nf()", "x = = 1"])
def test_a_failing_script_reads_as_under_python(code, console):
    path = console.write("job.py", code)
    assert console.mpnb("run", path, status=1).stderr == console.python(path, status=1).stderr


def test_a_notebook_has_ipython_and_stops_at_its_first_error(console):
    cells = [
        {"cell_type": "markdown", "source": "# Title"},
        "import asyncio\ntask = asyncio.create_task(asyncio.sleep(0, 6))",
        "n = await task\n!echo {n}",
        "%%capture kept\n!echo hidden",
        "kept.stdout[:6]",
        "len('a call')",
        {"source": "print('skipped')", "metadata": {"tags": ["skip-execution"]}},
        {"source": "[][0]", "metadata": {"tags": ["raises-exception"]}},
        "%who_ls\nprint(n)\nn / 0",
        "print('not reached')",
    ]
    done = console.mpnb("run", console.write("job.ipynb", notebook_text(*cells)), status=1)
    assert done.stdout == "6\n'hidden'\n6\n"
    assert "IndexError" in done.stderr and "In[9]" in done.stderr.replace("In [", "In[")
    assert done.stderr.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize(("name", "said"), [("none.py", "cannot be read"), ("a.ipynb", "is empty")])
def test_a_file_that_cannot_be_run(name, said, console, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    console.write("a.ipynb", "")
    assert cli.main(["run", str(console.work / name)]) == 2
    assert said in capsys.readouterr().err


def test_enable_in_a_script_follows_libraries_and_settings(console):
    console.write("helper.py", "import mpnb\nmpnb.enable()\nprint('imported')\nRATE = 1")
    code = """
        import calendar, multiprocessing as mp, sys
        calendar.setfirstweekday(3)
        import mpnb
        mpnb.enable(worker_devices=[5])
        import helper, os
        helper.RATE = 2
        mpnb.enable(stall_after=100)
        def look():
            from .beside import RATE
            return calendar.firstweekday(), helper.RATE * RATE, os.environ["CUDA_VISIBLE_DEVICES"]
        with mp.get_context("spawn").Pool(1) as pool:
            print(pool.apply(look), "IPython" in sys.modules)
    """
    console.write("jobs/beside.py", "RATE = 5")
    console.write("jobs/job.py", code)
    done = console.python("-m", "jobs.job")
    assert (done.stdout, done.stderr) == ("imported\nimported\n(3, 10, '5') False\n", "")
