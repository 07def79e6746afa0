"""The collector's settings stay the notebook's, whatever mpnb is doing on any thread."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from mpnb.base.collector import gc_paused
from tests.kernel import METHODS, PRELUDE, Kernel

# An installed library whose import looks at the collector, and waits halfway if it is asked to.
LIBRARY = """
import gc, __main__
SEEN = gc.isenabled(), gc.get_threshold()
getattr(__main__, "halfway", int)()
"""


def install_library(kernel):
    kernel.install(tuner=LIBRARY)
    kernel.run("""
        import gc, threading
        gc.set_threshold(900, 11, 12)
        usual = gc.get_threshold()
    """)


def test_work_on_another_thread_leaves_the_collector_to_the_cell():
    work = gc_paused()
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(work.__enter__).result()
            assert gc.isenabled()
            gc.disable()
            thread.submit(work.__exit__, None, None, None).result()
            assert not gc.isenabled()
        finally:
            gc.enable()


def test_a_librarys_import_sees_the_notebooks_settings(kernel):
    install_library(kernel)
    kernel.run("import tuner")
    assert kernel.value("tuner.SEEN") == (True, kernel.value("usual"))


def test_a_cell_tunes_the_collector_while_another_thread_imports(kernel):
    install_library(kernel)
    kernel.run("""
        meeting = threading.Barrier(2)
        halfway = lambda: (meeting.wait(), meeting.wait())
        importer = threading.Thread(target=__import__, args=["tuner"])
        importer.start()
        meeting.wait()
        gc.set_threshold(*(3 * count for count in gc.get_threshold()))
        meeting.wait()
        importer.join()
    """)
    tripled = tuple(3 * count for count in kernel.value("usual"))
    assert kernel.value("gc.get_threshold(), mp.Pool(1).apply(gc.get_threshold)") == (tripled,) * 2


@pytest.mark.parametrize("method", METHODS)
def test_a_worker_that_another_thread_starts_during_a_pause_collects(method):
    with Kernel(method) as kernel:
        kernel.run(PRELUDE)
        kernel.run("""
            import gc
            from concurrent.futures import ThreadPoolExecutor
            from mpnb.base.collector import gc_paused
            with gc_paused(), ThreadPoolExecutor(1) as thread:
                collects = thread.submit(lambda: mp.Pool(1).apply(gc.isenabled)).result()
        """)
        assert kernel.value("collects, gc.isenabled()") == (True, True)
