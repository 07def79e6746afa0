"""Deaths, interrupts, `%mpnb stop`, and what is left when the kernel ends."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.kernel import PRELUDE, Kernel, linux_only, needs_torch, posix_only, running, wait_until

DIE = """
    def die(*_):
        __import__("faulthandler")._sigsegv()
    class DiesOnArrival:
        def __reduce__(self):
            return die, ()
    class DiesOnLeaving:
        __reduce__ = die
"""


@pytest.mark.parametrize(
    ("call", "doing"),
    [
        ("mp.Pool(1, die).apply(abs, (1,))", "while starting"),
        ("mp.Pool(1, id, (DiesOnArrival(),)).apply(abs, (1,))", "while starting"),
        ("pool.apply(id, (DiesOnArrival(),))", "while running id"),
        ("pool.map(die, range(10_000), 1)", "while running die"),
        ("list(pool.imap(die, [1]))", "while running die"),
        ("pool.apply(DiesOnLeaving)", "while running DiesOnLeaving"),
    ],
)
def test_a_pool_reports_a_death_wherever_it_happens(shared, call, doing):
    shared.run(DIE + "    pool = mp.Pool(2)")
    error = shared.fail(call).error
    assert error.startswith("WorkerCrash") and f"{doing}: segmentation fault" in error
    assert "in die" in error and "_sigsegv()" in error
    assert shared.value("pool.map(abs, [-1, -2])") == [1, 2]


def test_a_death_in_the_middle_of_a_large_result(shared):
    shared.run("""
        def half_sent():
            from mpnb.workers.in_worker.bootstrap import this_worker
            if sys.platform == "win32":
                this_worker.work._pipe.send_bytes((10**6).to_bytes(8, "little") + bytes(5))
            else:
                os.write(this_worker.work.handle.value, (10**6).to_bytes(8, "little") + bytes(5))
            os._exit(9)
        pool = mp.Pool(2)
        assert "exit code 9" in str(error_of(pool.apply, half_sent))
        assert pool.map(abs, [-1]) == [1]
    """)


def test_a_worker_killed_while_idle_is_reported_and_replaced(any_kernel):
    cell = any_kernel.run("""
        import psutil
        pool = mp.Pool(1)
        first = pool.apply(os.getpid)
        until(lambda: mpnb.status()["workers"][0]["state"] == "idle")
        psutil.Process(first).kill()
        until(lambda: "worker_crash" in codes())
        assert pool.apply(os.getpid) != first
    """)
    assert "died while idle" in cell.output


def test_sys_exit_in_a_task_is_no_hang(shared):
    assert "exit code 0" in shared.fail("mp.Pool(1).apply(sys.exit)").error
    assert "exit code 4" in shared.fail("mp.Pool(1).apply(sys.exit, (4,))").error


def test_an_executor_keeps_its_exception_and_gains_the_report(any_kernel):
    any_kernel.run(DIE + "    executor = Executor(2)")
    error = any_kernel.fail("executor.submit(die).result()").error
    assert (
        error.startswith("BrokenProcessPool")
        and "segmentation fault" in error
        and "in die" in error
    )
    assert any_kernel.fail("executor.submit(abs, 1)").error.startswith("BrokenProcessPool")
    any_kernel.run("executor.shutdown()\nassert not mp.active_children()")


def test_waiting_on_a_queue_for_a_dead_process_is_an_error(shared):
    shared.run(DIE + "    results = mp.Queue()")
    failed = shared.fail("mp.Process(target=die, args=(results,)).start()\nresults.get()")
    assert failed.error.startswith("WorkerCrash") and "segmentation fault" in failed.output


def test_so_it_is_when_the_queue_lies_behind_many_other_arguments(shared):
    shared.run(DIE + "    results, rows = mp.Queue(), [[n] for n in range(1000)]")
    cell = "mp.Process(target=die, args=(rows, results)).start()\nresults.get()"
    assert shared.fail(cell).error.startswith("WorkerCrash")


def test_stacks_say_where_each_worker_is(any_kernel):
    any_kernel.run("""
        def hog():
            Path("stuck").touch()
            time.sleep(1000)  # the line
        pool = mp.Pool(2)
        pending = pool.apply_async(hog)
        until(Path("stuck").exists)
    """)
    wait_until(
        lambda: "in hog\n    time.sleep(1000)  # the line" in any_kernel.run("%mpnb stacks").output
    )
    assert any_kernel.run("%mpnb stop").output == "Stopped 2 workers.\n"
    assert "stopped by the user" in any_kernel.fail("pending.get()").error
    assert any_kernel.value("pool.apply(abs, (-1,)), codes()") == (1, [])


@pytest.mark.parametrize(
    "wait",
    ["Executor(1).submit(stick).result()", "mp.Process(target=stick).start(); mp.Queue().get()"],
)
def test_stop_from_another_thread_fails_whoever_waits(shared, wait):
    shared.run("""
        from mpnb.monitor import stop
        Path("stuck").unlink(missing_ok=True)
        threading.Thread(target=lambda: (until(Path("stuck").exists), stop())).start()
    """)
    assert "stopped by the user" in shared.fail(wait).error
    (shared.folder / "stuck").unlink()


@pytest.mark.parametrize(
    "cell",
    [
        "pool.map(lambda _: stick(), range(100), 1)",
        "[r.get() for r in [pool.apply_async(stick) for _ in range(9)]]",
        "pool.apply(lambda: (signal.signal(signal.SIGINT, signal.SIG_IGN), stick()))",
        "with Executor(2) as executor: list(executor.map(lambda _: stick(), range(100)))",
    ],
)
def test_an_interrupt_is_quiet_and_the_next_run_works(any_kernel, cell):
    any_kernel.run(
        "pool, other = mp.Pool(2), mp.Pool(1)\nearlier = other.apply_async(until, (Path('go').exists,))"
    )
    interrupted = any_kernel.interrupt(cell)
    assert (
        interrupted.error.startswith("KeyboardInterrupt") and "Traceback" not in interrupted.output
    )
    any_kernel.run("""
        both = mp.Barrier(2)
        assert sorted(pool.map(lambda _: both.wait(100), range(2), 1)) == [0, 1]
        Path("go").touch()
        assert earlier.get() and not codes()
    """)


MOODY = """
    from torch.utils.data import DataLoader
    class Moody:
        def __len__(self):
            return 6
        def __getitem__(self, index):
            if index == 3 and Path("hang").exists():
                stick("hung")
            if index == 3 and Path("crash").exists():
                die()
            return index
    new_loader = lambda: DataLoader(Moody(), batch_size=2, num_workers=2, persistent_workers=True)
    loader = new_loader()
    epoch = lambda: [batch.tolist() for batch in loader]
    Path("hang").touch()
"""


@needs_torch
def test_a_persistent_loader_works_again_after_an_interrupt_or_a_crash(kernel):
    kernel.run(DIE + MOODY)
    interrupted = kernel.interrupt("""
        batches = iter(loader)
        next(batches)
        is_waiting = lambda: batches._meter._epoch.is_waited_for and Path("hung").exists()
        threading.Thread(target=lambda: (until(is_waiting), Path("stuck").touch())).start()
        next(batches)
    """)
    assert (
        interrupted.error.startswith("KeyboardInterrupt") and "Traceback" not in interrupted.output
    )
    kernel.run("assert not mp.active_children()\nPath('hang').rename('crash')")
    assert "sample 3: segmentation fault" in kernel.fail("epoch()").error
    assert kernel.value("Path('crash').unlink() or epoch()") == [[0, 1], [2, 3], [4, 5]]


@needs_torch
def test_an_interrupt_ends_a_loaders_workers_wherever_in_the_iterator_it_falls(any_kernel):
    any_kernel.run(MOODY)
    any_kernel.run("""
        import pytest
        def interrupt_in(name):
            def trace(frame, *_):
                if frame.f_code.co_qualname == name:
                    raise KeyboardInterrupt
            sys.settrace(trace)
        starting = "_MultiProcessingDataLoaderIter._reset", "SentToWorkers.__init__"
        for name in *starting, "record_function.__enter__", "Meter.next", "Meter._note_wait":
            loader = new_loader()
            with pytest.raises(KeyboardInterrupt):
                interrupt_in(name)
                epoch()
            assert not mp.active_children(), name
    """)
    assert "it was interrupted" in any_kernel.fail("next(loader._iterator)").error
    assert any_kernel.value("Path('hang').unlink() or epoch()") == [[0, 1], [2, 3], [4, 5]]


@needs_torch
def test_after_an_interrupt_in_the_loop_no_epoch_waits_for_what_was_read_ahead(kernel):
    kernel.run(MOODY)
    kernel.interrupt("for batch in loader: until(Path('hung').exists), stick()")
    assert kernel.value("Path('hang').unlink() or epoch()") == [[0, 1], [2, 3], [4, 5]]

    workers = kernel.value("{child.pid for child in mp.active_children()}")
    kernel.interrupt("batches = iter(loader)\nfor batch in batches: stick()")
    assert kernel.value("next(batches).tolist(), epoch()") == ([2, 3], [[0, 1], [2, 3], [4, 5]])
    assert kernel.value("{child.pid for child in mp.active_children()}") == workers


GARBAGE = """
    import gc
    Path("hang").unlink()
    gc.disable()
    epoch()
    loader.itself = loader
    del loader
"""


@needs_torch
def test_a_loader_that_is_collected_while_output_is_carried_waits_for_no_thread(kernel):
    kernel.run(MOODY + GARBAGE)
    kernel.run("""
        from mpnb.output.in_kernel.pump import pump
        from mpnb.workers.in_kernel import worker
        waiting = []
        for each in worker.living.values():
            each.ended.wait = lambda _: waiting.append(threading.current_thread())
        with pump._lock:
            gc.collect()
            assert len(worker.living) == 2 and not mp.active_children()
        assert threading.main_thread() not in waiting
        until(lambda: not worker.living)
    """)


def test_nor_does_a_pool(kernel):
    kernel.run("""
        import gc
        from mpnb.output.in_kernel.pump import pump
        from mpnb.workers.in_kernel import worker
        gc.disable()
        pool, waiting = mp.Pool(2), []
        pool.map(abs, [1, 2])
        for dispatcher in pool._terminate._callback.__self__.dispatchers:
            dispatcher.finished.wait = waiting.append
        pool.itself = pool
        del pool
        with pump._lock:
            gc.collect()
            assert not mp.active_children() and not waiting
        until(lambda: not worker.living)
    """)


@needs_torch
@linux_only
def test_a_forked_worker_leaves_alone_a_loader_that_it_collects():
    with Kernel("fork") as kernel:
        kernel.run(PRELUDE)
        kernel.run(MOODY + GARBAGE)
        assert not kernel.run("with mp.Pool(1) as pool: pool.apply(gc.collect)").output
        assert kernel.value("len(mp.active_children())") == 2


def test_a_slow_start_is_an_error_only_when_a_timeout_is_set(kernel):
    kernel.run("%config Mpnb.start_timeout = 0.5")
    assert "did not start within 0.5 s" in kernel.fail("mp.Pool(1, stick).apply(abs, (1,))").error
    kernel.run("%config Mpnb.start_timeout = None")
    assert kernel.value("mp.Pool(1, time.sleep, (1,)).apply(abs, (-1,))") == 1


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(" é", "") as name:  # Short, as it is to hold a socket.
        yield Path(name)


@pytest.mark.parametrize("whole_group", [False, pytest.param(True, marks=posix_only)])
def test_nothing_is_left_when_the_kernel_is_killed(folder, whole_group):
    with Kernel(env=dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(folder))) as kernel:
        kernel.run(PRELUDE)
        kernel.run(
            "%%spawn_safe\ndef hold_the_gil():\n    Path('stuck').touch()\n    return 10**10**10"
        )
        kernel.run("""
            from multiprocessing import shared_memory
            from concurrent.futures import ProcessPoolExecutor
            def nested():
                pool = mp.Pool(1)
                pool.apply(hold_the_gil)
            executor, manager, lock = ProcessPoolExecutor(1), mp.Manager(), mp.Lock()
            block = shared_memory.SharedMemory(create=True, size=8)
            executor.submit(nested)
        """)
        kernel.wait_for_file("stuck")
        names = kernel.value("[block.name, 'sem.' + (lock._semlock.name or '/')[1:]]")
        shared = [Path("/dev/shm", name) for name in names if sys.platform == "linux"]
        processes = kernel.descendants()
        assert (
            all(path.exists() for path in shared)
            and list(folder.glob("mpnb-*"))
            and len(processes) > 3
        )
        os.killpg(kernel.process.pid, signal.SIGKILL) if whole_group else kernel.process.kill()
        wait_until(lambda: not any(map(running, processes)))
        wait_until(
            lambda: (
                not any(
                    path.exists()
                    for path in [*shared, *folder.glob("mpnb-*"), *folder.glob("pymp-*")]
                )
            )
        )


@linux_only
def test_an_out_of_memory_kill_is_told_from_another(kernel, tmp_path):
    """The cgroup's files stand in for a container that is short of memory."""
    (tmp_path / "cgroup").write_text("0::/box\n")
    (tmp_path / "box").mkdir()
    (tmp_path / "box/memory.max").write_text("2000000000\n")
    (tmp_path / "box/memory.events").write_text("oom 0\noom_kill 0\n")
    kernel.run(f"""
        from mpnb.system import machine
        machine.CGROUPS, machine.OWN_CGROUP = Path({str(tmp_path)!r}), Path({str(tmp_path)!r}, "cgroup")
        def killed(kills):
            Path({str(tmp_path)!r}, "box/memory.events").write_text(f"oom_kill {{kills}}")
            os.kill(os.getpid(), signal.SIGKILL)
        pool = mp.Pool(1)
    """)
    assert "killed (SIGKILL)" in kernel.fail("pool.apply(killed, (0,))").error
    assert (
        "killed, out of memory (the limit is 2.0 GB)"
        in kernel.fail("pool.apply(killed, (1,))").error
    )
    assert "killed (SIGKILL)" in kernel.fail("pool.apply(killed, (1,))").error
    assert kernel.value("codes()") == ["out_of_memory", "worker_crash"]
