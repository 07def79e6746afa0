import pytest

from tests.integrations.notebook import findings, needs, notebook, workers
from tests.kernel import wait_until

pytestmark = needs("datasets")

CELLS = [
    "%mpnb method spawn",
    """
    import os, time
    from pathlib import Path
    from datasets import Dataset

    rows = Dataset.from_dict({"n": list(range(20))})
    OFFSET = 100

    class Scaler:
        def __call__(self, n):
            return n * 2 + OFFSET

    scaler = Scaler()

    def scale(row):
        return {"scaled": scaler(row["n"])}

    def prepare(num_proc):
        scaled = rows.map(scale, num_proc=num_proc)
        return scaled.filter(lambda row: row["scaled"] > OFFSET + 20, num_proc=num_proc)

    def pids():
        return sorted(set(rows.map(lambda _: {"pid": os.getpid()}, num_proc=2)["pid"]))
    """,
]


@pytest.fixture(scope="module")
def kernel():
    with notebook(*CELLS) as started:
        yield started


def test_map_and_filter_match_and_keep_their_fingerprints(kernel):
    assert kernel.value("__import__('multiprocess').get_start_method()") == "spawn"
    kernel.run("prepared = prepare(2)")
    assert kernel.value("prepared.to_dict()") == kernel.value("prepare(None).to_dict()")
    assert len(workers(kernel, "pool")) == 4
    assert findings(kernel) == []
    kernel.run("%unload_ext mpnb")
    kernel.run("__import__('multiprocess').set_start_method('fork', force=True)")
    try:
        assert kernel.value("prepare(2)._fingerprint") == kernel.value("prepared._fingerprint")
    finally:
        kernel.run("%load_ext mpnb")
        kernel.run("%mpnb method spawn")


def test_the_fallback(kernel):
    assert kernel.value("os.getpid() not in pids()")
    kernel.run("%%single_process\nseen = pids()")
    assert kernel.value("seen == [os.getpid()]")


def test_stop_ends_a_map(kernel):
    cell = kernel.start("""
        import threading
        from mpnb.monitor.actions import stop

        def stop_once_begun():
            while not Path("begun").exists():
                time.sleep(0.02)
            stop()

        threading.Thread(target=stop_once_begun).start()
        rows.map(lambda _: Path("begun").touch() or time.sleep(1000), num_proc=2)
    """)
    wait_until((kernel.folder / "begun").exists, timeout=120)
    assert "stopped" in kernel.finish(cell, 30).error
    assert {worker["state"] for worker in workers(kernel)} == {"exited"}


def test_a_crash_ends_a_map(kernel):
    error = kernel.fail("rows.map(lambda _: os._exit(77), num_proc=2)").error
    assert "exit code 77" in error or "abruptly died" in error
    assert any("exit code 77" in finding["message"] for finding in findings(kernel))
