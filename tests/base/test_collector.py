"""Holding off the collector never changes what a cell has set."""

import gc
from concurrent.futures import ThreadPoolExecutor

from mpnb.base.collector import gc_paused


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
