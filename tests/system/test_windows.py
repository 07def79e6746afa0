"""What only Windows shows."""

import contextlib
import sys
from pathlib import Path

import psutil
import pytest

from tests.kernel import PRELUDE, Kernel, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def test_the_janitor_outlives_a_kill_of_the_kernels_tree():
    with Kernel() as kernel:
        kernel.run(PRELUDE)
        kernel.run("%%spawn_safe\ndef task(): return 1")
        kernel.run("pool = mp.Pool(1)\npool.apply(task)")
        assert kernel.scratch.left()
        for process in [*kernel.process.children(recursive=True), kernel.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not kernel.scratch.left())


def test_a_worker_under_pythonw_can_run_a_program():
    with Kernel(python=Path(sys.executable).with_name("pythonw.exe")) as kernel:
        kernel.run(PRELUDE)
        kernel.run("import multiprocessing, subprocess")
        kernel.wait_until_warm()
        kernel.run("""
            for _ in range(2):
                with mp.Pool(1) as pool:
                    done = pool.apply(subprocess.run, ["echo hi"], {"shell": True, "stdout": -1})
                assert done.stdout.strip() == b"hi"
        """)


def test_large_data_is_read_only_when_a_copy_cannot_be_promised(kernel):
    kernel.run("""
        import _winapi, numpy as np
        table = np.arange(1_000_000)
        def fill_the_paging_file():
            def view(handle, access, *rest, stock=_winapi.MapViewOfFile):
                if access == _winapi.FILE_MAP_COPY:
                    raise OSError(None, "The paging file is too small", None, 1455)
                return stock(handle, access, *rest)
            _winapi.MapViewOfFile = view
        with mp.Pool(1, fill_the_paging_file) as pool:
            pool.apply(int)
            assert pool.apply(lambda: int(table[-1])) == 999_999
            assert "read-only" in str(error_of(pool.apply, lambda: table.fill(0)))
        assert codes() == ["shared_memory_full"]
    """)
