"""Many workers, many threads, a huge argument, and a neighbour."""

import pytest

from tests.kernel import PRELUDE, Kernel, linux_only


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


@pytest.mark.timeout(600)
def test_a_3_gb_argument(kernel, request):
    if not request.config.getoption("full"):
        pytest.skip("needs 12 GB of memory")
    kernel.run("ends = lambda data: (len(data), data[:1], data[-1:])")
    call = "mp.Pool(1).apply(ends, (bytes(3 << 30) + b'z',))"
    assert kernel.value(call) == ((3 << 30) + 1, b"\0", b"z")


def test_two_kernels_in_one_folder_keep_their_modules_apart(kernel):
    with Kernel() as other:
        other.run(PRELUDE + f"os.chdir({str(kernel.folder)!r})")
        for number, each in enumerate([kernel, other]):
            each.run(f"%%spawn_safe common\ndef which(): return {number}")
        call = "mp.Pool(1).apply(__import__('common').which)"
        assert (kernel.value(call), other.value(call)) == (0, 1)
