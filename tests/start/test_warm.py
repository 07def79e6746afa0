"""A warm worker cannot be told from a cold one, and the warm path never gets in the way."""

import contextlib
import os
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.kernel import PRELUDE, Kernel, linux_only, posix_only, running, wait_until

MODES = [pytest.param("True", marks=linux_only), '"spares"']


def helpers(kernel):
    return [h["pid"] for h in kernel.value("mpnb.status()['helpers']") if h["role"] != "janitor"]


@pytest.fixture(params=MODES)
def warmed(request, kernel):
    kernel.run(f"%config Mpnb.warm_start = {request.param}")
    kernel.run("import multiprocessing, random\nimport numpy as np")
    wait_until(lambda: helpers(kernel))
    kernel.wait_until_warm()
    return kernel


def test_a_warm_worker_has_the_notebooks_latest_surroundings(warmed):
    warmed.run('%config Mpnb.worker_devices = ["7"]')
    warmed.wait_until_warm()
    ready = helpers(warmed)
    warmed.run("""
        os.environ["LATE"] = "yes"
        os.umask(0o027), os.mkdir("later"), os.chdir("later")
        def look():
            return dict(os.environ), os.getcwd(), os.umask(0o027), np.random.rand(), {os.getpid(), os.getppid()}
        first, second = (mp.Pool(1).apply(look) for _ in range(2))
        assert first[:3] == (dict(os.environ, CUDA_VISIBLE_DEVICES="7"), *look()[1:3]) and first[3] != second[3]
    """)
    assert warmed.value("first[4]") & set(ready)


def test_exit_codes_terminate_and_unflushed_files(warmed):
    warmed.run("""
        def leave():
            global file
            file = open("unclosed", "w")
            file.write("kept")
            sys.exit(5)
        leaver, stayer = mp.Process(target=leave), mp.Process(target=stick)
        leaver.start(), stayer.start(), leaver.join(), until(Path("stuck").exists), stayer.join(0.01)
        assert (leaver.exitcode, stayer.exitcode, stayer.is_alive()) == (5, None, True)
        stayer.terminate(), stayer.join()
        assert stayer.exitcode == -signal.SIGTERM and Path("unclosed").read_text() == "kept"
    """)


def test_workers_start_cold_when_the_warm_process_has_died(warmed):
    warmed.run("pool = mp.Pool(1)\npool.apply(abs, (1,))")
    for process in map(psutil.Process, helpers(warmed)):
        process.kill()
        wait_until(lambda process=process: not running(process))
    assert warmed.value("pool.apply(abs, (-1,)), mp.Pool(1).apply(abs, (-2,))") == (1, 2)
    warmed.run("pool.close(); pool.join(); assert not codes()")


@posix_only
def test_workers_start_cold_when_the_warm_process_is_stopped(warmed):
    for process in map(psutil.Process, helpers(warmed)):
        process.suspend()
        wait_until(lambda process=process: process.status() == psutil.STATUS_STOPPED)
    assert warmed.value("mp.Pool(1).apply(abs, (-2,))") == 2


def test_idle_ones_are_released_but_not_while_there_are_workers(warmed):
    warmed.run("""
        from mpnb.start.in_kernel import warm
        pool = mp.Pool(1)
        warm.IDLE_SECONDS = 0.2
        warm.warm.prepare()
        pool.apply(time.sleep, (0.6,))
    """)
    ready = [psutil.Process(pid) for pid in helpers(warmed)]
    assert ready
    warmed.run("pool.terminate()")
    wait_until(lambda: not any(map(running, ready)))


@contextlib.contextmanager
def with_library(folder, text, first=""):
    """A kernel that has imported an installed module called `library`."""
    site = Path(sysconfig.get_path("purelib", f"{os.name}_user", {"userbase": folder}))
    site.mkdir(parents=True)
    (site / "library.py").write_text(text)
    with Kernel(env={"PYTHONUSERBASE": str(folder)}) as kernel:
        kernel.run(f"{PRELUDE}sys.path.append({str(site)!r})\n{first}")
        kernel.run("import multiprocessing, library")
        yield kernel


def test_a_spare_has_its_device_before_it_imports_anything(tmp_path):
    record = "import os\nopen(f'.{os.getpid()}', 'w').write(str(os.getenv('CUDA_VISIBLE_DEVICES')))"
    with with_library(tmp_path, record) as kernel:
        kernel.run("%config Mpnb.warm_start = 'spares'\n%config Mpnb.worker_devices = ['3', '5']")
        kernel.wait_until_warm()
        ready = helpers(kernel)
        kernel.run("""
            both = mp.Barrier(2)
            def look(_):
                both.wait()
                return Path(f".{os.getpid()}").read_text(), os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()
        """)
        seen = sorted(kernel.value("mp.Pool(2).map(look, range(2), 1)"))
        assert [row[:2] for row in seen] == [("3", "3"), ("5", "5")]
        assert {row[2] for row in seen} <= set(ready)


def test_no_spare_is_added_once_imports_have_shown_that_it_would_not_fit(tmp_path):
    with with_library(tmp_path, "held = b'x' * (200 << 20)") as kernel:
        kernel.run("""
            from mpnb.system import machine
            from mpnb.start.in_kernel.warm import warm
            warm.release()
            import psutil
            used = lambda: sum(psutil.Process(p.started.child.pid).memory_info().rss for p in warm.ready)
            machine.memory_available = lambda: (1 << 30) + (330 << 20) - used()
            %config Mpnb.warm_start = 'spares'
        """)
        kernel.wait_until_warm()
        assert len(helpers(kernel)) == 1
        assert kernel.value("mp.Pool(2).map(abs, [-1, -2])") == [1, 2]


@pytest.mark.parametrize("mode", MODES)
def test_a_library_is_imported_beside_the_notebook(tmp_path, mode):
    text = """
import os, sys, time
if "ipykernel" not in sys.modules:
    open(".begun", "w").close()
while not os.path.exists(".begun"):
    time.sleep(0.01)
"""
    with with_library(tmp_path, text, f"%config Mpnb.warm_start = {mode}") as kernel:
        ready = helpers(kernel)
        assert kernel.value("mp.Pool(1).apply(lambda: {os.getpid(), os.getppid()})") & set(ready)


def test_a_notebook_with_no_sign_of_workers_gets_no_process(kernel):
    kernel.run("import numpy")
    assert not kernel.descendants()


@linux_only
def test_a_library_that_starts_a_thread_is_kept_out_of_the_template(tmp_path):
    text = "import threading\nthread = threading.Thread(target=threading.Event().wait, daemon=True)\nthread.start()"
    with with_library(tmp_path, text) as kernel:
        kernel.wait_until_warm()
        alive, parent = kernel.value(
            "mp.Pool(1).apply(lambda: (library.thread.is_alive(), os.getppid()))"
        )
        assert alive and [parent] == helpers(kernel)


def test_large_data_is_written_once_and_again_only_when_it_changes(kernel):
    kernel.run("""
        import numpy as np, pandas as pd
        from mpnb.serialize import blocks
        frame = pd.DataFrame({"x": np.ones(1_000_000)})
        def total():
            return frame.x.sum()
        def files():
            return [written.handle for written in blocks._written.values()]
        assert mp.Pool(1).apply(total) == 1e6
        [first] = files()
        assert mp.Pool(1).apply(total) == 1e6 and files() == [first]
        frame.iloc[777_777, 0] = 2
        assert mp.Pool(1).apply(total) == 1e6 + 1 and first not in files()
    """)


@linux_only
def test_large_data_goes_to_disk_when_memory_is_short(kernel):
    kernel.run("""
        import numpy as np
        from mpnb.system import machine
        from mpnb.serialize import blocks
        machine.memory_available = lambda: 100_000_000
        table = np.ones(10_000_000)
        assert mp.Pool(1).apply(lambda: table.sum()) == 1e7
        [written] = blocks._written.values()
        assert "memfd" not in os.readlink(f"/proc/self/fd/{written.handle.value}")
    """)
