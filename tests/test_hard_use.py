"""Long and rough use. This is the short form; MPNB_TEST_SCALE=10 gives the full one."""

import os

import pytest

from tests.kernel import PRELUDE, Kernel, linux_only, needs_torch, posix_only, running, wait_until

SCALE = int(os.environ.get("MPNB_TEST_SCALE", "1"))
SECONDS = 400 * SCALE
pytestmark = pytest.mark.timeout(SECONDS + 60)

HELD = """
    import gc, multiprocessing, psutil, tempfile
    import numpy as np
    def held():
        gc.collect()
        until(lambda: not any(t.name.startswith("mpnb") and "warm" not in t.name for t in threading.enumerate()))
        process = psutil.Process()
        return process.num_fds(), threading.active_count(), len(process.children(recursive=True)), process.memory_info().rss
    def stays_flat(before):
        after = held()
        assert after[:3] == before[:3] and after[3] - before[3] < 30e6, (before, after)
"""


@linux_only
@needs_torch
def test_many_pools_and_epochs_leave_nothing_behind(kernel):
    kernel.run(HELD + "    import torch\n    from torch.utils.data import DataLoader")
    kernel.wait_until_warm()
    kernel.run(
        f"""
        table, lock = np.ones(500_000), mp.Lock()
        def task(n):
            with lock:
                return torch.full((50_000,), table[n])
        def once():
            with mp.Pool(2) as pool:
                assert sum(pool.map(task, range(4))).sum() == 200_000
            assert sum(batch.sum() for batch in DataLoader(table[:8], 4, num_workers=2)) == 8
        once()
        before = held()
        for _ in range({100 * SCALE}):
            once()
        stays_flat(before)
    """,
        timeout=SECONDS,
    )


@linux_only
def test_a_cell_run_again_and_again_against_a_living_pool(kernel):
    kernel.run(HELD + "    pool = mp.Pool(1)")
    cell = """
        table = np.full(500_000, {n})
        class Reader:
            def read(self):
                return table[-1]
        assert pool.apply(Reader().read) == {n}
    """
    kernel.wait_until_warm()
    measure = "[(p.num_fds(), p.memory_info().rss) for p in map(psutil.Process, [KERNEL, pool._pool[0].pid])]"
    for n in range(100 * SCALE):
        kernel.run(cell.format(n=n))
        if n == 5:
            before = kernel.value(measure)
    for (files, memory), (files_after, memory_after) in zip(
        before, kernel.value(measure), strict=True
    ):
        assert files_after <= files + 2 and memory_after - memory < 40e6


@posix_only
def test_random_faults_give_the_right_result_or_an_error_and_no_orphan():
    with Kernel() as kernel:
        kernel.run(
            PRELUDE + "import contextlib, multiprocessing, psutil, random\nfrom mpnb import monitor"
        )
        kernel.wait_until_warm()
        kernel.run("""
            def work(n):
                time.sleep(0.001 * (n % 3))
                return n * n
            def kill(pids):
                with contextlib.suppress(psutil.Error, IndexError):
                    psutil.Process(chance.choice(pids)).kill()
            def with_pool(use):
                with mp.Pool(2, maxtasksperchild=chance.choice([None, 20])) as pool:
                    return list(use(pool))
            def with_executor():
                with Executor(2) as executor:
                    return list(executor.map(work, range(60)))
            WAYS = [
                lambda: with_pool(lambda pool: pool.map(work, range(60), 1)),
                lambda: with_pool(lambda pool: pool.imap(work, range(60))),
                with_executor,
            ]
            FAULTS = [
                lambda: kill([w["pid"] for w in mpnb.status()["workers"] if w["exit_code"] is None]),
                lambda: kill([h["pid"] for h in mpnb.status()["helpers"] if h["role"] == "template"]),
                lambda: os.killpg(0, signal.SIGINT),
                mpnb.single_process,
                monitor.stop,
                lambda: mp.active_children() and get_ipython().extension_manager.unload_extension("mpnb"),
            ]
            chance, outcomes = random.Random(0), set()
            def trial():
                fault = threading.Timer(chance.uniform(0, 0.12), chance.choice(FAULTS))
                way = chance.choice(WAYS)
                try:
                    fault.start()
                    try:
                        assert way() == [n * n for n in range(60)]
                    finally:
                        fault.join()
                    outcomes.add("right")
                except (RuntimeError, KeyboardInterrupt):
                    outcomes.add("error")
        """)
        for _ in range(50 * SCALE):
            cell = kernel.finish(kernel.start("trial()"))
            assert not cell.error or cell.error.startswith("KeyboardInterrupt"), cell.traceback
            kernel.run(
                "%load_ext mpnb\n%mpnb single off\n__import__('gc').collect()\nuntil(lambda: not mp.active_children(), 30)"
            )
        assert kernel.value("outcomes") == {"right", "error"}
        processes = kernel.descendants()
        assert len(processes) <= 3  # The template, the janitor and the resource tracker.
        kernel.process.kill()
        wait_until(lambda: not any(map(running, processes)))


@linux_only
def test_64_workers_fed_from_several_threads(kernel):
    kernel.wait_until_warm()
    kernel.run("""
        from concurrent.futures import ThreadPoolExecutor
        everyone, offset = mp.Barrier(64), 1
        with mp.Pool(64) as pool, ThreadPoolExecutor(8) as threads:
            assert sorted(pool.map(lambda _: everyone.wait(), range(64), 1)) == list(range(64))
            sums = threads.map(lambda k: sum(pool.map(lambda n: k * n + offset, range(500), 3)), range(16))
            assert list(sums) == [k * 124_750 + 500 for k in range(16)]
    """)


@pytest.mark.skipif(SCALE == 1, reason="needs 12 GB of memory")
def test_a_3_gb_argument(kernel):
    assert kernel.value("mp.Pool(1).apply(len, (bytes(3 << 30),))") == 3 << 30


def test_two_kernels_in_one_folder_keep_their_modules_apart(kernel):
    with Kernel() as other:
        other.run(PRELUDE + f"os.chdir({str(kernel.folder)!r})")
        for number, each in enumerate([kernel, other]):
            each.run(f"%%spawn_safe common\ndef which(): return {number}")
        call = "mp.Pool(1).apply(__import__('common').which)"
        assert (kernel.value(call), other.value(call)) == (0, 1)
