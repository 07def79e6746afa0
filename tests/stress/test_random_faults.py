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


SWEEPS = """
    import collections, random
    from mpnb import monitor
    %config Mpnb.replace_crashed_workers = True
    def work(n, fates):
        if (fate := fates.get(n)) == "crash":
            os._exit(9)
        time.sleep(1000 if fate == "hang" else fate or 0)
        return n * n
    def meddle(stop, pauses, ends_hangs):
        for pause in pauses:
            if stop.wait(pause):
                return
            for worker in mpnb.status()["workers"]:
                hangs = ends_hangs and (worker["item_seconds"] or 0) > 0.3
                if worker["item"] and (hangs or pause < 0.003):
                    monitor.fail_item(worker["id"], worker["item"])
    def sweep(way, calls, size):
        if way == "pool":
            with mp.Pool(2, maxtasksperchild=chance.choice([None, 3])) as pool:
                return pool.starmap(work, calls, size)
        with Executor(2) as executor:
            # Unlike the futures that `map` holds, these are not cancelled by the first error.
            futures = [executor.submit(work, *call) for call in calls]
        for future in futures:
            assert not future.exception() or isinstance(future.exception(), ERRORS)
        return {n: f.result() for n, f in enumerate(futures) if not f.exception()}
    ERRORS = mpnb.TaskTimeout, mpnb.WorkerCrash
    outcomes = collections.Counter()
    def trial():
        count, timeout = 40, chance.choice([None, 0.4])
        get_ipython().run_line_magic("config", f"Mpnb.task_timeout = {timeout}")
        fates = {n: chance.choice([0.002, 0.015, 0.015, 0.1]) for n in chance.sample(range(count), 15)}
        bad = {n: chance.choice(["crash", "hang"]) for n in chance.sample(range(count), chance.randrange(4))}
        way, size = chance.choice(["pool", "pool", "executor"]), chance.choice([1, 7, count])
        print(way, size, timeout, bad, flush=True)
        stop, own = threading.Event(), random.Random(chance.random())
        meddler = threading.Thread(target=meddle, args=(stop, iter(lambda: own.uniform(0, 0.03), None), not timeout))
        meddler.start()
        try:
            results = sweep(way, [(n, fates | bad) for n in range(count)], size)
        except ERRORS:
            results = mpnb.partial_results()
        finally:
            stop.set(), meddler.join()
        results = dict(enumerate(results)) if type(results) is list else results
        job = mpnb.status()["jobs"][-1]
        assert all(result == n * n and n not in bad for n, result in results.items()), results
        assert (job["done"], job["failed"]) == (len(results), count - len(results)), job
        assert job["state"] == ("done" if len(results) == count else "failed"), job
        outcomes.update(right=len(results), bad=len(bad), ended=job["failed"] - len(bad))
"""


def test_timeouts_and_single_items_that_are_ended(rounds, seed):
    """Each item has its own result or is counted as failed, and never both."""
    with Kernel() as kernel:
        for cell in PRELUDE, SWEEPS, f"chance = random.Random({seed})":
            kernel.run(cell)
        for _ in range(rounds(100)):
            kernel.run("trial()")
        print(f"\nseed {seed}: {kernel.value('dict(outcomes)')}")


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
