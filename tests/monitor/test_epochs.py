"""A loader's epochs as jobs, and `%mpnb tune`."""

import pytest

from tests.kernel import needs_torch

pytestmark = needs_torch


@pytest.fixture
def cells(shared):
    shared.run("""
        import random, torch
        from torch.utils.data import DataLoader, Subset
        class Scans:
            reads = 0
            def __len__(self):
                return 100
            def __getitem__(self, index):
                self.reads += 1
                time.sleep(0.3 if index == 40 else 0.002)
                return random.random() if index != 78 else int("truncated")
        def job(*names):
            last = mpnb.status()["jobs"][-1]
            return tuple(last[name] for name in names or ("state", "done", "failed", "total"))
    """)
    return shared


@pytest.mark.parametrize(
    ("options", "single"),
    [("0", "off"), ("1", "off"), ("1, persistent_workers=True", "off"), ("1", "on")],
)
def test_an_epoch_is_a_job_under_its_loaders_name(cells, options, single):
    cells.run(f"%mpnb single {single}")
    cells.run(f"""
        loaders = {{"train": DataLoader(Subset(Scans(), range(38, 44)), 2, num_workers={options})}}
        for _ in range(2):
            assert len(list(loaders["train"])) == 3 and job() == ("done", 3, 0, 3)
            assert job("function", "in_kernel") == ("loaders['train']", {options == "0" or single == "on"})
            assert job("slowest")[0][0]["sample"] == "sample 2 (40 in Scans)"
            assert 0.5 < job("waiting_share")[0] <= 1 and job("strips")[0][0]["spans"]
        def validate():
            held_out = DataLoader(Subset(Scans(), [1, 78, 2]), num_workers={options})
            return error_of(list, held_out)
        assert validate().__notes__ == ["The input was sample 1 (78 in Scans)"]
        assert job() == ("failed", 1, 1, 3) and job("function") == ("held_out",)
        for batch in loaders["train"]:
            break
    """)
    assert cells.value("job()") == ("stopped", 1, 0, 3)
    cells.run("del loaders")


def test_a_wait_for_a_free_core_is_not_blamed_on_workers(cells):
    """Workers that are not scheduled look like this one, which sleeps as it starts."""
    cells.run("""
        for _ in range(3):
            list(DataLoader(range(2), num_workers=1, worker_init_fn=lambda _: time.sleep(0.6)))
        assert "workers_slower_than_none" not in codes()
    """)


def test_tune_leaves_everything_as_it_was(cells):
    cells.run("""
        from mpnb.pytorch import tuning
        tuning._SECONDS = 0.1
        generator = torch.Generator().manual_seed(1)
        scans = Scans()
        loader = DataLoader(Subset(scans, range(30)), 3, shuffle=True, generator=generator)
        def state():
            tensors = torch.get_rng_state(), generator.get_state()
            return [t.tolist() for t in tensors], random.getstate(), dict(vars(loader)), scans.reads
        def drawn_by_a_worker():
            with mp.Pool(1) as pool:
                return pool.apply(lambda: random.random())
        random.seed(0)
        expected = drawn_by_a_worker()
        random.seed(0)
        before = state()
    """)
    lines = cells.run("%mpnb tune loader").output.splitlines()
    assert lines[2].split()[0] == "0" and lines[2].endswith("(now)")
    assert lines[-1].startswith("Best: loader = DataLoader(..., num_workers=")
    cells.run("assert state() == before and not mp.active_children()")
    assert cells.value("drawn_by_a_worker() == expected")
    assert cells.finish(cells.start("%mpnb tune scans")).error.startswith("UsageError")
    print(*lines, sep="\n")
