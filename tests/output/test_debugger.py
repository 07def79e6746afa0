"""`breakpoint()` in a worker and under the fallback."""

import re
import subprocess
import sys

import pytest

from tests.front_end import answer, prompt, run, start
from tests.kernel import METHODS, PRELUDE, TIMEOUT, Kernel, Scratch, wait_until

TASK = """
UNNAMED = "not in the task"
def task(x):
    secret = x * 617
    breakpoint()
    secret += 1
    return secret
"""
MAP = "with mp.Pool(2) as pool:\n    results = pool.map(task, {}, 1)"


@pytest.fixture(scope="module", params=[m for m in METHODS if m != "forkserver"] + ["single"])
def notebook(request):
    with Kernel(request.param.replace("single", "spawn")) as kernel:
        kernel.run(PRELUDE)
        kernel.run(TASK)
        kernel.is_single = request.param == "single"
        kernel.run(f"mpnb.single_process({kernel.is_single})")
        yield kernel


def test_it_shows_the_cell_and_the_task_goes_on(notebook):
    typed = "p UNNAMED", "ll", "where", "n", "secret = -x", "return", "n"
    screen = run(notebook, MAP.format([2]), *typed)
    assert re.search(r"> cell \d+, line [45], in task\(\)", screen.output)
    assert "'not in the task'" in screen.output
    assert "secret = x * 617" in screen.output
    assert "mpnb" not in screen.output
    assert notebook.value("results")[0] in (-1, -2)  # From 3.13, it stops a line earlier.


def test_workers_take_turns(notebook):
    screen = run(notebook, MAP.format([1, 2]), *["p x", "p secret", "c"] * 2)
    numbers = list(map(int, re.findall(r"(?m)^\d+$", screen.output)))
    assert numbers in ([1, 617, 2, 1234], [2, 1234, 1, 617])
    assert notebook.value("results") == [618, 1235]


def test_one_q_leaves_the_whole_map(notebook):
    screen = start(notebook, MAP.format(range(20)))
    answer(notebook, screen, "q")
    assert notebook.finish(screen).error.startswith("BdbQuit")
    run(notebook, MAP.format([1]), "c")


def test_interrupt_gets_out_and_the_pool_lives_on(notebook):
    screen = start(notebook, "pool = mp.Pool(2)\npool.map(task, range(9), 1)")
    prompt(notebook, screen)
    notebook.manager.interrupt_kernel()
    assert notebook.finish(screen).error.startswith("KeyboardInterrupt")
    assert "Traceback" not in screen.output
    run(notebook, "with pool:\n    assert pool.apply(task, [1]) == 618", "c")


def test_a_worker_that_is_killed_at_its_prompt_gives_up_its_turn(notebook):
    if notebook.is_single:
        pytest.skip("there is no worker")
    screen = start(notebook, MAP.format([1]))
    prompt(notebook, screen)
    notebook.wait_for_output(screen, "in task")
    [worker] = [p for p in notebook.descendants() if f"(pid {p.pid})" in screen.output]
    worker.kill()
    assert notebook.finish(screen).error.startswith("WorkerCrash")
    assert "hello" in run(notebook, "print(input())", "hello").output


def test_with_no_input_it_is_an_error(notebook):
    screen = run(notebook, MAP.format([1, 2]), fails=True)
    assert re.match(r"RuntimeError: The breakpoint at cell \d+, line 4 .* no input", screen.error)
    skip = 'with __import__("unittest.mock").mock.patch.dict(os.environ, PYTHONBREAKPOINT="0"):'
    notebook.run(f"{skip}\n    with mp.Pool(1) as pool:\n        pool.map(task, [1])")


def test_a_process_that_stops_between_cells_waits_for_one(notebook):
    first = start(
        notebook,
        """
        def later():
            until(Path("go").exists)
            os.remove("go")
            Path("result").write_text(str(task(1)))
        process = mp.Process(target=later)
        process.start()
        """,
    )
    notebook.finish(first)
    (notebook.folder / "go").touch()
    notebook.wait_for_output(first, "For its prompt, run %mpnb debug")
    assert "617" in run(notebook, "%mpnb debug", "p secret", "c").output
    assert notebook.value("process.join() or Path('result').read_text()") == "618"


def test_a_worker_at_a_prompt_neither_stalls_nor_times_out(notebook):
    if notebook.is_single:
        pytest.skip("there is no worker")
    notebook.run("%config Mpnb.stall_after = 0.2\n%config Mpnb.task_timeout = 2.5")
    screen = start(notebook, MAP.format([1]))
    answer(notebook, screen, "time.sleep(3)", "c")
    assert not notebook.finish(screen).error
    notebook.run("%config Mpnb.stall_after = 60\n%config Mpnb.task_timeout = None")
    assert "stalled" not in screen.output


def test_an_attached_debugger_keeps_its_hook():
    pytest.importorskip("debugpy")
    with Kernel() as kernel:
        kernel.run("import sys\n%mpnb single on")
        assert kernel.value("sys.breakpointhook.__module__").startswith("mpnb")
        arguments = {"clientID": "test", "adapterID": "python"}
        content = {"type": "request", "seq": 1, "command": "initialize", "arguments": arguments}
        kernel.client.control_channel.send(kernel.client.session.msg("debug_request", content))
        kernel.client.get_control_msg(timeout=TIMEOUT)
        assert kernel.value("sys.breakpointhook.__module__").startswith("debugpy")


@pytest.mark.parametrize(("typed", "said"), [("p x + 40\nc\n", "42"), ("", "takes no input")])
def test_a_script_reads_its_own_input(typed, said):
    scratch = Scratch()
    script = scratch.work / "script.py"
    script.write_text(
        "import multiprocessing as mp, mpnb\n"
        "def task(x):\n    breakpoint()\n"
        "if __name__ == '__main__':\n"
        "    mpnb.enable()\n"
        "    with mp.get_context('spawn').Pool(1) as pool:\n"
        "        pool.map(task, [2])\n"
    )
    done = subprocess.run(
        [sys.executable, script], input=typed, env=scratch.variables, text=True,
        capture_output=True, timeout=TIMEOUT, check=False,
    )  # fmt: skip
    wait_until(lambda: not scratch.left())
    scratch.remove()
    assert said in done.stdout + done.stderr
    assert bool(done.returncode) == (not typed)
