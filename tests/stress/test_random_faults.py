"""A fault at a random moment gives the right result or an error: never a hang or an orphan."""

import psutil
import pytest

from tests.kernel import PRELUDE, Kernel, needs_torch, posix_only, running, wait_until

pytestmark = [posix_only, pytest.mark.timeout(3600)]

POOLS = """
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
"""

LOADERS = """
    from torch.utils.data import DataLoader
    class Squares:
        __len__ = lambda self: 60
        __getitem__ = lambda self, n: work(n)
    def epoch(**options):
        return [int(n) for batch in DataLoader(Squares(), 3, num_workers=2, **options) for n in batch]
    WAYS = [epoch, lambda: epoch(persistent_workers=True)]
"""

TRIALS = """
    import collections, contextlib, gc, multiprocessing, psutil, random
    from mpnb import monitor
    def work(n):
        time.sleep(0.001 * (n % 3))
        return n * n
    def kill(pids, pick):
        with contextlib.suppress(psutil.Error, IndexError):
            psutil.Process(pids[int(pick * len(pids))]).kill()
    FAULTS = {
        "worker": lambda pick: kill([w["pid"] for w in mpnb.status()["workers"] if w["exit_code"] is None], pick),
        "template": lambda pick: kill([h["pid"] for h in mpnb.status()["helpers"] if h["role"] == "template"], pick),
        "interrupt": lambda _: os.killpg(0, signal.SIGINT),
        "switch": lambda _: mpnb.single_process(),
        "stop": lambda _: monitor.stop(),
        # Before there is a worker, this would only test Python without mpnb.
        "unload": lambda _: mp.active_children() and get_ipython().extension_manager.unload_extension("mpnb"),
    }
    HARMLESS = "switch", "unload"
    outcomes = collections.Counter()
    def trial():
        name, way = chance.choice(list(FAULTS)), chance.choice(WAYS)
        fault = threading.Timer(chance.uniform(0, 0.12), FAULTS[name], [chance.random()])
        print(name, fault.interval, WAYS.index(way), flush=True)
        try:
            fault.start()
            try:
                assert way() == [n * n for n in range(60)]
            finally:
                fault.join()
            outcomes["right"] += 1
        except (RuntimeError, KeyboardInterrupt):
            if name in HARMLESS:
                raise
            outcomes["error"] += 1
    def recover():
        gc.collect()
        until(lambda: not mp.active_children(), 30)
"""


@pytest.mark.parametrize(
    ("ways", "count"),
    [
        pytest.param(POOLS, 500, id="pools"),
        pytest.param(LOADERS, 200, id="loaders", marks=needs_torch),
    ],
)
def test_faults(ways, count, rounds, seed):
    with Kernel() as kernel:
        for cell in PRELUDE, TRIALS, ways, f"chance = random.Random({seed})":
            kernel.run(cell)
        for number in range(rounds(count)):
            if number % 4:  # The others meet whatever the last fault left of the warm start.
                kernel.wait_until_warm()
            cell = kernel.finish(kernel.start("trial()"))
            is_late_interrupt = cell.output.startswith("interrupt") and "Keyboard" in cell.error
            assert not cell.error or is_late_interrupt, cell.output + cell.traceback
            kernel.run("%load_ext mpnb\n%mpnb single off\nrecover()")
        outcomes = kernel.value("dict(outcomes)")
        print(f"\nseed {seed}: {outcomes}")
        assert outcomes["right"]
        wait_until(lambda: len(kernel.descendants()) <= 2)  # Template and resource tracker.
        processes = kernel.descendants()
        kernel.process.kill()
        wait_until(lambda: not any(map(running, processes)))
        wait_until(lambda: not orphans_in(kernel.folder))


def orphans_in(folder):
    """One whose parent was killed is no longer the kernel's descendant, but is still in its folder."""
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder.resolve())]
