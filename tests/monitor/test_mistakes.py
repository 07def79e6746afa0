"""`change_not_returned` and `repeated_random_numbers` name real mistakes, and nothing else."""

import pytest

from tests.kernel import needs_torch

NAMED = """
import collections, functools, random, numpy as np
def named(code):
    found = [f for f in mpnb.status()["findings"] if f["code"] == code and f["active"]]
    sys.modules["mpnb.base.journal"]._findings.clear()
    return [f["message"].split("`")[1] for f in found]
"""
# A global, a task's body, and whether the notebook loses a change.
CHANGES = [
    ("[]", "if n > 2: kept.append(n)", True),
    ("[None] * 8", "kept[n] = n", True),
    ("collections.Counter()", "kept['all'] += n", True),
    ("np.zeros(8)", "kept[n] = 1", True),
    ("0", "global kept; kept += n + 1", True),
    ("[]", "kept.append(n); return n", False),
    ("{}", "if n not in kept: kept[n] = n", False),
    ("[1]", "print(end=''.join(kept[:0]))", False),
    ("{}", "kept['seed'] = n; repr(kept)", False),
    ("None", "global kept; kept = [n]", False),
    ("np.frombuffer(mp.RawArray('d', 8))", "kept[n] = 1", False),
    ("[np.frombuffer(mp.RawArray('d', 8))]", "kept[0][n] = 1", False),
]


def test_a_change_that_is_not_returned(any_kernel):
    any_kernel.run(NAMED)
    for value, body, is_lost in CHANGES:
        any_kernel.run(f"kept = {value}\ndef task(n):\n    {body}")
        any_kernel.run("with mp.Pool(1) as pool:\n    pool.map(task, range(8), 1)")
        assert any_kernel.value("named('change_not_returned')") == ["kept"] * is_lost, body


def test_joblib_and_submits_lose_changes_too(kernel):
    pytest.importorskip("joblib")
    kernel.run(NAMED + "from joblib import Parallel, delayed\nkept = []")
    kernel.run("def task(n): kept.append(n)")
    for work in (
        "Parallel(2)(delayed(task)(n) for n in range(4))",
        "with Executor(1) as executor: executor.submit(functools.partial(task, 1))",
    ):
        kernel.run(work)
        assert kernel.value("named('change_not_returned')") == ["kept"]


# A generator, a task's expression, and whether two workers repeat each other.
DRAWS = [
    ("random.Random(1)", "rng.random()", True),
    ("np.random.RandomState(1)", "rng.rand(2000)", True),
    ("np.random.default_rng()", "helper()", True),
    ("random.Random(1)", "rng.seed(n), rng.random()", False),
    ("np.random.RandomState(1)", "rng.seed(n + 5), rng.rand()", False),
    ("np.random.default_rng()", "rng, np.random.rand(), random.random()", False),
]


def test_a_pools_workers_repeat_a_global_generator(kernel):
    kernel.run(NAMED + "def helper(): return rng.random()\nboth = mp.Barrier(2)")
    for generator, draw, is_repeated in DRAWS:
        kernel.run(f"rng = {generator}\ndef task(n):\n    both.wait(100)\n    return {draw}")
        kernel.run("with mp.Pool(2) as pool:\n    pool.map(task, range(2), 1)")
        assert kernel.value("named('repeated_random_numbers')") == ["rng"] * is_repeated, draw


@needs_torch
def test_a_loaders_epochs_repeat_a_generator_unless_each_worker_seeds_it(kernel):
    kernel.run(
        NAMED
        + """
import torch, types
from torch.utils.data import DataLoader, get_worker_info
class Noisy:
    def __init__(self):
        self.steps = [types.SimpleNamespace(rng=torch.Generator())]
    def __len__(self):
        return 2
    def __getitem__(self, n):
        return torch.rand(1, generator=self.steps[0].rng)
def seed(_):
    get_worker_info().dataset.steps[0].rng.manual_seed(get_worker_info().seed)
def epochs(**options):
    loader = DataLoader(Noisy(), num_workers=1, **options)
    return [*loader] == [*loader], named("repeated_random_numbers")
"""
    )
    assert kernel.value("epochs()") == (True, ["dataset.steps[0].rng"])
    assert kernel.value("epochs(worker_init_fn=seed)") == (False, [])
    assert kernel.value("epochs(persistent_workers=True)") == (False, [])
