import contextlib
import os
import signal

import psutil
import pytest

from tests.kernel import PRELUDE, Kernel, linux_only, posix_only, wait_until

pytestmark = posix_only

DIE_AT_REMOVAL = """
from mpnb.system import create_memory, machine
from mpnb.workers.in_worker.bootstrap import _enter_deleted_folder

def die_at_removal(act):
    removals = "os.rmdir", "os.remove"
    sys.addaudithook(lambda event, _: event in removals and os.kill(os.getpid(), signal.SIGKILL))
    act()

def kill_a_worker_in(act):
    worker = mp.Process(target=die_at_removal, args=[act])
    worker.start(), worker.join()
    assert worker.exitcode == -signal.SIGKILL
"""
DIE_WITH_A_FOLDER = """
def die_once_made(frame, event, function):
    if event == "c_return" and function is os.mkdir and any(temporary.glob("mpnb-*")):
        Path("made").touch()
        os.kill(KERNEL, signal.SIGKILL)

temporary = Path(os.environ["TMPDIR"])
sys.setprofile(die_once_made)
"""


@pytest.fixture
def at_work():
    """Leaving the kernel's block checks that no process or file outlives it."""
    with Kernel() as kernel:
        kernel.run(PRELUDE)
        kernel.run("%%spawn_safe\ndef task(): return 1")
        kernel.run("pool = mp.Pool(1)\npool.apply(task)")
        assert kernel.scratch.left()
        yield kernel


def janitor_of(kernel):
    [pid] = kernel.value("[h['pid'] for h in mpnb.status()['helpers'] if h['role'] == 'janitor']")
    return psutil.Process(pid)


def test_it_cleans_up_after_a_restart_that_terminates_every_process(at_work):
    for process in [janitor_of(at_work), *at_work.descendants(), at_work.process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    wait_until(lambda: not at_work.scratch.left())


def test_one_that_has_been_stopped_is_replaced(at_work):
    at_work.wait_until_warm()  # Or the warm start could be what replaces it.
    os.kill((stopped := janitor_of(at_work)).pid, signal.SIGSTOP)
    at_work.run(f"until(lambda: __import__('psutil').Process({stopped.pid}).status() == 'stopped')")
    assert at_work.value("mp.Pool(1).apply(task)") == 1
    assert janitor_of(at_work) != stopped


def test_no_other_thread_can_fork_while_it_is_being_started():
    with Kernel("fork") as kernel:
        kernel.run(PRELUDE)
        kernel.run("""
            from concurrent.futures import ThreadPoolExecutor
            from mpnb.system import janitor, starts
            start, could_fork = janitor.start_detached, []
            def try_to_fork():
                if is_free := starts.starting.acquire(blocking=False):
                    starts.starting.release()
                return is_free
            def watched(*arguments):
                with ThreadPoolExecutor(1) as other:
                    could_fork.append(other.submit(try_to_fork).result())
                return start(*arguments)
            janitor.start_detached = watched
            with mp.Pool(1) as pool:
                pool.apply(int)
        """)
        assert kernel.value("could_fork") == [False]


@linux_only
@pytest.mark.parametrize(
    ("method", "unloads"), [("spawn", False), ("fork", False), ("spawn", True)]
)
def test_it_removes_what_a_killed_worker_was_about_to_remove(method, unloads, monkeypatch):
    monkeypatch.setenv("MPNB_TEST_PROFILE", "macos")
    with Kernel(method) as kernel:
        kernel.run(PRELUDE + DIE_AT_REMOVAL)
        kernel.run("for act in machine.umask, _enter_deleted_folder: kill_a_worker_in(act)")
        kernel.run("kill_a_worker_in(lambda: create_memory(1))")
        assert len(list(kernel.scratch.temporary.iterdir())) >= 3
        if unloads:
            kernel.run("%unload_ext mpnb")
        else:
            kernel.process.kill()
        wait_until(lambda: not any(kernel.scratch.temporary.iterdir()))


@pytest.mark.parametrize(
    "cell",
    [
        "%%spawn_safe\nx = 1",
        "Parallel(2, temp_folder=temporary)(delayed(len)(np.ones(1 << 20)) for _ in 'ab')",
    ],
    ids=["spawn_safe", "joblib"],
)
def test_it_knows_of_a_folder_before_that_is_made(cell):
    pytest.importorskip("joblib")
    with Kernel() as kernel:
        kernel.run(PRELUDE + "import numpy as np\nfrom joblib import Parallel, delayed")
        kernel.run(DIE_WITH_A_FOLDER)
        kernel.start(cell)
        kernel.wait_for_file("made")
        wait_until(lambda: not kernel.scratch.left())
