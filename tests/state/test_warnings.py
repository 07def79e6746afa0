"""`stale_value` and `copied_not_shared` are said when they are true, and only then."""

import pytest

from tests.kernel import PRELUDE, Kernel, needs_torch, posix_only

LARGE = """
import numpy as np, pandas as pd
array = np.arange(300_000.0)
strided = np.arange(600_000.0)[::2]
table = pd.DataFrame({"x": np.ones(300_000), "name": ["a", "b"] * 150_000})
records = [{"id": i} for i in range(30_000)]
records.append(records)
def read():
    return array[0], strided[0], table.x[0], len(records)
pool = mp.Pool(1)
pool.apply(read)
"""


def test_large_values_changed_in_place(kernel):
    kernel.run(LARGE)
    assert not kernel.run("table.describe(), table.name.str.len()\npool.apply(read)").output
    cell = kernel.run("""
        array[[5, 6]] = array[[6, 5]]
        strided[-1] = table.loc[7, "x"] = records[-2]["id"] = -1
        pool.apply(read)
    """)
    for name in "array", "strided", "table", "records":
        assert cell.output.count(f"stale_value: `{name}`") == 1


@posix_only
def test_under_fork_a_large_value_is_sampled():
    with Kernel("fork") as kernel:
        kernel.run(PRELUDE + LARGE)
        assert not kernel.run("table.describe(), table.name.str.len()\npool.apply(read)").output
        cell = kernel.run("array *= 2; table['x'] += 1; records.append({})\npool.apply(read)")
        for name in "array", "table", "records":
            assert cell.output.count(f"stale_value: `{name}`") == 1


def test_a_large_value_is_compared_once_in_a_cell_between_rounds(shared):
    cell = shared.run("""
        import collections
        class Counted(collections.UserList):
            def __getstate__(self):
                Path("looks").open("a").write("x")
                return vars(self)
        big = Counted(range(100_000))
        with mp.Pool(1) as pool:
            pool.apply(lambda: len(big))
            big.append(0)
            pool.apply(lambda: len(big))
            looks = Path("looks").read_text()
            for _ in range(5):
                pool.apply(lambda: len(big))
        assert Path("looks").read_text() == looks
    """)
    assert cell.output.count("stale_value: `big`") == 1


@needs_torch
def test_persistent_workers(kernel):
    cell = kernel.run("""
        import torch
        from torch.utils.data import DataLoader
        OFFSET = 0
        class Rows:
            def __init__(self):
                self.values, self.epoch = torch.zeros(400_000), mp.Value("i")
            def __len__(self):
                return 2
            def __getitem__(self, i):
                return self.values[i] + OFFSET + self.epoch.value
        rows = Rows()
        loader = DataLoader(rows, num_workers=1, persistent_workers=True)
        for rows.epoch.value in range(3):
            assert [int(batch) for batch in loader] == [rows.epoch.value] * 2
        assert not mpnb.why(loader).problems
        with mp.Pool(1) as pool:
            assert pool.apply(lambda: len(loader)) == 2
    """)
    assert "stale_value" not in cell.output
    assert "stale_value: `OFFSET`" in kernel.run("OFFSET = 1\nlist(loader)").output
    output = kernel.run("rows.values[9] = 1\nlist(loader)").output
    assert output.count("stale_value") == output.count("`loader.dataset`") == 1


@pytest.mark.parametrize(
    ("call", "form"),
    [
        ("pool.apply(id, [queue.Queue()])", "Queue"),
        ("pool.map(len, [(1, threading.Event())])", "Event"),
        ("mp.Process(target=id, args=[threading.Lock()]).start()", "Lock"),
        ("mp.Pool(1, id, [threading.Semaphore()]).terminate()", "Semaphore"),
        ("pool.apply(id, [types.SimpleNamespace(lock=threading.Lock())])", None),
    ],
)
def test_a_threads_object_as_an_argument(shared, call, form):
    output = shared.run(f"import queue, types\nwith mp.Pool(1) as pool:\n    {call}").output
    assert "copied_not_shared" in output and f"Manager().{form}()" in output if form else not output


def test_a_function_whose_closure_changes_is_stale_and_one_that_is_only_called_is_not(kernel):
    kernel.run("""
        import functools
        def make():
            rate = 1
            def change():
                nonlocal rate
                rate = 2
            return change, lambda n: n * rate
        change, scale = make()
        @functools.singledispatch
        def twice(n): return 2 * n
        pool = mp.Pool(1)
        assert pool.apply(lambda: scale(twice(1))) == 2
    """)
    kernel.run("scale(twice(1.5))\npool.apply(lambda: scale(twice(1)))\nassert not codes()")
    assert (
        "`scale` was changed in place"
        in kernel.run("change()\npool.apply(lambda: scale(1))").output
    )
