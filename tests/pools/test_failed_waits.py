"""A wait that wakes just as its pool ends gets the result or the real error, and no other."""

import threading

import pytest

from mpnb.waits import waiting
from tests.kernel import PRELUDE, Kernel


def test_a_result_that_comes_just_before_the_end_is_not_lost():
    result = threading.Event()

    def check():
        result.set()
        raise RuntimeError("The pool has ended.")

    assert waiting.wait_in_slices(result.wait, None, check)
    with pytest.raises(RuntimeError, match="has ended"):
        waiting.wait_in_slices(threading.Event().wait, None, check)


def test_a_failed_pool_gives_its_error_before_the_job_has_been_told():
    with Kernel() as kernel:
        kernel.run(PRELUDE)
        kernel.run("""
            pool = mp.Pool(1)
            result = pool.apply_async(stick)
            until(Path("stuck").exists)
            scheduler = pool._taskqueue.scheduler
            scheduler.abandon = lambda *_: None  # The failing thread has not got that far.
            scheduler.fail(RuntimeError("The cause."))
            pool.terminate()
        """)
        assert kernel.fail("result.get()").error == "RuntimeError: The cause."
