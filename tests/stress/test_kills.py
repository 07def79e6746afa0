"""A sweep is killed at random moments, and resumed from its checkpoint."""

import random
import time

import pytest

from tests.kernel import PRELUDE, Kernel

ITEMS = 240
SWEEP = """
    from joblib import Parallel, delayed
    def simulate(n):
        note(n, "began")
        time.sleep([0, 0.001, 0.02, 0.1][n * 7 % 11 % 4])
        note(n, "ended")
        return {"n": n, "data": bytes([n]) * (n * 500)}
    def note(n, event):
        with open(f"{FOLDER}/{os.getpid()}.log", "a") as log:
            log.write(f"{n} {event} {time.time()}\\n")
    def by_map(inputs):
        with mp.Pool(2) as pool:
            return pool.map(simulate, inputs)
    def by_imap(inputs):
        with mp.Pool(2) as pool:
            return list(pool.imap(simulate, inputs))
    def by_submits(inputs):
        with Executor(2) as executor:
            return [f.result() for f in [executor.submit(simulate, n) for n in inputs]]
    def by_joblib(inputs):
        return Parallel(2)(delayed(simulate)(n) for n in inputs)
"""


def events_in(folder):
    """Read and remove the logs. A line that a kill cut short is left out."""
    events = []
    for log in folder.glob("*.log"):
        events += [line.split() for line in log.read_text().split("\n")[:-1]]
        log.unlink()
    return [(int(n), event, float(moment)) for n, event, moment in events]


def attempt(folder, way, seconds, *, from_first_item):
    """Run the sweep in a new kernel. Return when it was killed, or None if it finished first."""
    with Kernel() as kernel:
        kernel.run(f"{PRELUDE}\nFOLDER = {str(folder)!r}")
        kernel.run(SWEEP)
        cell = kernel.start(f"""
            with mpnb.checkpoint(f"{{FOLDER}}/sweep.mpnb"):
                results = by_{way}(range({ITEMS}))
            assert results == [{{"n": n, "data": bytes([n]) * (n * 500)}} for n in range({ITEMS})]
        """)
        reply = from_first_item and kernel.wait(cell.id, 150, lambda: any(folder.glob("*.log")))
        if reply := reply or kernel.wait(cell.id, seconds):
            assert reply["status"] == "ok", cell.traceback
            return None
        return time.time()  # Leaving the block kills it, and checks that nothing outlives it.


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("way", ["map", "imap", "submits", "joblib"])
def test_only_unfinished_items_run_again(tmp_path, rounds, seed, way):
    chance, kills, settled, checked = random.Random(f"{seed} {way}"), 0, set(), 0
    while True:
        is_last = kills >= rounds(50)
        seconds = 150 if is_last else chance.uniform(0, 2.5)
        # A busy machine would otherwise have most kills fall before any work.
        killed_at = attempt(tmp_path, way, seconds, from_first_item=chance.random() < 0.8)
        events = events_in(tmp_path)
        began = [n for n, event, _ in events if event == "began"]
        assert len(set(began)) == len(began) and settled.isdisjoint(began)
        checked += len(settled)
        if is_last:
            assert killed_at is None
            break
        if killed_at:
            kills += 1
            settled |= {n for n, event, at in events if event == "ended" and at < killed_at - 1}
        else:
            (tmp_path / "sweep.mpnb").unlink()
            settled.clear()
    print(f"{kills} kills; {checked} times, an item that had finished was seen not to run again")
