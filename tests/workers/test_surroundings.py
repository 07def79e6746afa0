"""Seeds and thread counts follow what was done, however the cell spells it."""

from tests.kernel import PRELUDE, Kernel, needs_torch

DRAWS = """
import pickle, random
import numpy as np, torch
def draw():
    with mp.Pool(1) as pool:
        return pool.apply(lambda: (random.random(), np.random.rand(), torch.rand(1).item()))
def repeatable():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
def load_seed_urls():
    pass
"""


@needs_torch
def test_streams_repeat_only_after_seeding(shared):
    shared.run(DRAWS)
    shared.run("repeatable()\nfirst = draw()")
    shared.run("load_seed_urls()\nassert not set(first) & set(draw())")
    shared.run("repeatable()\nassert draw() == first")
    shared.run("assert b'mpnb' not in pickle.dumps([random.choice, np.random.mtrand._rand])")
    assert shared.value("np.random.rand() == np.random.RandomState(1).rand()")


@needs_torch
def test_thread_counts_that_a_helper_chose(shared):
    shared.run("""
        import numpy, threadpoolctl, torch
        def counts():
            blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
            return {library["num_threads"] for library in blas}, torch.get_num_threads()
        def in_worker():
            with mp.Pool(2) as pool:
                return pool.apply(counts)
        shares, more = in_worker(), os.cpu_count() + 1
        with threadpoolctl.threadpool_limits(more, "blas"):
            assert in_worker()[0] == counts()[0]
        assert in_worker() == shares
        getattr(torch, "set_num_threads")(default := torch.get_num_threads())
        assert in_worker()[1] == default
    """)


def test_a_limit_from_before_mpnb_was_loaded():
    with Kernel(load=False) as kernel:
        kernel.run("import numpy, threadpoolctl\nthreadpoolctl.threadpool_limits(1)")
        kernel.run("%load_ext mpnb")
        kernel.run(PRELUDE)
        assert (
            kernel.value("mp.Pool(1).apply(threadpoolctl.threadpool_info)[0]['num_threads']") == 1
        )
