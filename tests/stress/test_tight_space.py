"""Few descriptors, file systems that are small or full, and an awkward temporary folder."""

import shutil
import subprocess
import tempfile

import pytest

from tests.kernel import PRELUDE, Kernel, linux_only, needs_torch

WORK = """
    import numpy as np
    table = np.ones(1_000_000)
    def read(n):
        print("reading", n)
        return table[n] + n
    with mp.Pool(2) as pool, Executor(2) as executor:
        assert pool.map(read, range(3)) == list(executor.map(read, range(3))) == [1, 2, 3]
"""

LOADER = """
    from torch.utils.data import DataLoader
    assert sum(batch.sum() for batch in DataLoader(table, 500_000, num_workers=2)) == 1_000_000
"""


def with_small(folder, size):
    """A command prefix that mounts a file system of that size there, for that process alone."""
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    wrapper = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, str(folder)]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("needs the right to mount a file system")
    return wrapper


@linux_only
@needs_torch
def test_a_small_shared_memory_is_worked_around_or_named():
    with Kernel(wrapper=with_small("/dev/shm", "64m")) as kernel:
        kernel.run(PRELUDE)
        kernel.run("""
            import torch
            from multiprocessing import shared_memory
            from torch.utils.data import DataLoader
            data = torch.ones(4, 20_000_000)
            assert [int(batch[0, -1]) for batch in DataLoader(data, 2, num_workers=1)] == [1, 1]
            assert "shared_memory_full" not in codes()
            def overfill():
                block = shared_memory.SharedMemory(create=True, size=100_000_000)
                block.buf[:] = bytes(100_000_000)
            pool = mp.Pool(1)
        """)
        assert "/dev/shm has no room" in kernel.fail("pool.apply(len, (data,))").error
        assert (
            "bus error (SIGBUS), as /dev/shm (67.1 MB) is full"
            in kernel.fail("pool.apply(overfill)").error
        )
        assert "shared_memory_full" in kernel.value("codes()")


@linux_only
@needs_torch
def test_a_full_disk_stops_only_what_must_write_and_says_so(tmp_path):
    with Kernel(wrapper=with_small(tmp_path, "1m"), env={"TMPDIR": str(tmp_path)}) as kernel:
        kernel.run(PRELUDE + "import torch")
        kernel.run("""
            os.chdir(os.environ["TMPDIR"])
            assert "No space" in str(error_of(Path("filler").write_bytes, bytes(2 << 20)))
        """)
        kernel.run(WORK)
        kernel.run(LOADER)
        cell = "%%spawn_safe\nran = True"
        assert "Free some space there" in kernel.fail(cell).error
        assert kernel.value("'ran' not in globals()")

        kernel.run("""
            from unittest import mock
            table = np.ones(10_000_000)
            with mock.patch("mpnb.system.machine.memory_available", lambda: 0), mp.Pool(1) as pool:
                assert pool.apply(read, (9_999_999,)) == 10_000_000
        """)
        kernel.run("os.remove('filler')")
        kernel.run(cell)
        kernel.run(WORK)


@needs_torch
def test_a_temporary_folder_with_spaces_and_accents():
    with (
        tempfile.TemporaryDirectory(" é ü", "") as folder,  # Short, as it is to hold a socket.
        Kernel(env=dict.fromkeys(["TMPDIR", "TEMP", "TMP"], folder)) as kernel,
    ):
        for cell in PRELUDE, WORK, LOADER, "%%spawn_safe helpers\ndef where(): return 'été'":
            kernel.run(cell)
        kernel.run(f"""
            import helpers
            assert helpers.__file__.startswith({folder!r})
            with mp.Manager() as manager, mp.Pool(1) as pool:
                found = manager.list()
                pool.apply(lambda: found.append(helpers.where()))
                assert list(found) == ["été"]
        """)


@linux_only
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_32_workers_and_many_values_fit_in_256_descriptors(method):
    with Kernel(method) as kernel:
        kernel.run(PRELUDE + "import numpy as np, resource")
        kernel.run("resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
        kernel.wait_until_warm()
        kernel.run("""
            everyone, counts = mp.Barrier(32), [mp.Value("i", n) for n in range(300)]
            arrays = [np.full(1 << 17, n) for n in range(300)]
            def meet(_):
                return everyone.wait(), int(arrays[-1][-1]), counts[-1].value
            with mp.Pool(32) as pool:
                assert sorted(pool.map(meet, range(32), 1)) == [(n, 299, 299) for n in range(32)]
        """)
