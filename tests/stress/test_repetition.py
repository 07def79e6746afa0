"""Whatever is done again and again, what the kernel and its helpers hold stays flat."""

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from tests.kernel import PRELUDE, Kernel, linux_only, needs_torch, wait_until

SECONDS = 1800
pytestmark = [linux_only, pytest.mark.timeout(SECONDS + 60)]


class Held(NamedTuple):
    processes: int
    descriptors: int
    threads: int
    shared_blocks: int
    temporary_files: int
    megabytes: int


def shared_blocks(process):
    """The sizes of the shared memory that it has mapped, with a name or without."""
    blocks = {}
    for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
        addresses, _, _, _, inode, *name = line.split()
        if name and name[0].startswith(("/memfd:", "/dev/shm/")):
            start, end = (int(address, 16) for address in addresses.split("-"))
            blocks[inode] = end - start
    return list(blocks.values())


def held(kernel):
    kernel.run("__import__('gc').collect()")
    with contextlib.suppress(psutil.Error, OSError):  # One that is ending: ask again.
        processes = [kernel.process, *kernel.descendants()]
        return Held(
            len(processes),
            sum(process.num_fds() for process in processes),
            kernel.value("threading.active_count()"),
            sum(len(shared_blocks(process)) for process in processes),
            len(list(kernel.temporary.rglob("*"))),
            sum(process.memory_info().rss for process in processes) // 10**6,
        )


def assert_flat(kernel, before):
    def is_flat():
        seen.append(after := held(kernel))
        allowed = before._replace(megabytes=before.megabytes + 40)
        return after and all(now <= limit for now, limit in zip(after, allowed, strict=True))

    seen = []
    try:
        wait_until(is_flat)  # A thread may be passing through, as when the template is topped up.
    finally:
        print(f"\nbefore: {before}\nafter:  {seen[-1]}")


@pytest.fixture
def kernel():
    with tempfile.TemporaryDirectory() as folder, Kernel(env={"TMPDIR": folder}) as started:
        started.temporary = Path(folder)
        started.run(PRELUDE + "import multiprocessing\nimport numpy as np")
        yield started


@needs_torch
def test_pools_and_epochs(kernel, rounds):
    kernel.run("import torch\nfrom torch.utils.data import DataLoader")
    kernel.wait_until_warm()
    kernel.run("""
        table, lock = np.ones(500_000), mp.Lock()
        def task(n):
            with lock:
                return torch.full((50_000,), table[n])
        def once():
            with mp.Pool(2) as pool:
                assert sum(pool.map(task, range(4))).sum() == 200_000
            assert sum(batch.sum() for batch in DataLoader(table[:8], 4, num_workers=2)) == 8
        once()
    """)
    before = wait_until(lambda: held(kernel))
    kernel.run(f"for _ in range({rounds(1000)}): once()", SECONDS)
    assert_flat(kernel, before)


@pytest.mark.parametrize("magic", ["", "%%spawn_safe\n"], ids=["plain", "spawn_safe"])
def test_one_cell_run_again_and_again_against_a_living_pool(kernel, rounds, magic):
    kernel.wait_until_warm()
    kernel.run("pool = mp.Pool(1)")
    steps = (
        "len(pool._taskqueue.scheduler.group.sender.steps)"  # Too small to show in the short form.
    )
    for n in range(6 + rounds(1000)):
        reader = "class Reader:\n    def read(self):\n        return table[-1]"
        kernel.run(f"{magic}table = np.full(500_000, {n})\n{reader}")
        kernel.run(f"assert pool.apply(Reader().read) == {n}")
        if n == 5:
            before, steps_before = wait_until(lambda: held(kernel)), kernel.value(steps)
    assert_flat(kernel, before)
    assert kernel.value(steps) == steps_before


@pytest.mark.parametrize(
    "use",
    [
        "with mp.Pool(2) as pool: assert pool.apply(last) == 1",
        "with Executor(2) as executor: assert executor.submit(last).result() == 1",
        pytest.param(
            "from torch.utils.data import DataLoader\n"
            "assert next(iter(DataLoader(table, num_workers=2))) == 1",
            marks=needs_torch,
        ),
    ],
    ids=["pool", "executor", "loader"],
)
def test_a_deleted_large_array_is_freed_with_its_shared_copy(kernel, use):
    kernel.run("import weakref\ntable = np.ones(20_000_000)\ndef last(): return table[-1]")
    kernel.run(use)
    assert max(shared_blocks(kernel.process)) >= 160e6
    kernel.run("gone = weakref.ref(table)\ndel table")
    wait_until(lambda: kernel.value("gone() is None"))
    wait_until(lambda: max(shared_blocks(kernel.process), default=0) < 1e6)
    descriptors = Path(f"/proc/{kernel.process.pid}/fd").iterdir()
    assert not [path for path in descriptors if "memfd:mpnb" in str(path.resolve())]


def test_unlinked_shared_memory_is_forgotten(kernel):
    kernel.run("""
        from multiprocessing.shared_memory import SharedMemory
        from mpnb.system.janitor import janitor
        block = SharedMemory(create=True, size=8)
        assert block.name in str(janitor._duties)
        block.unlink()
        assert block.name not in str(janitor._duties)
    """)
