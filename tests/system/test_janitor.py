import contextlib
import os
import signal

import psutil
import pytest

from tests.kernel import PRELUDE, Kernel, posix_only, wait_until

pytestmark = posix_only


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
