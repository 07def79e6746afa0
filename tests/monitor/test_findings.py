"""Each finding is provoked, and healthy runs raise none. Crashes and stale values are elsewhere."""

from tests.kernel import PRELUDE, Kernel, linux_only, needs_torch, posix_only


@needs_torch
def test_a_healthy_run_raises_none(any_kernel):
    cell = any_kernel.run("""
        %config Mpnb.stall_after = 1
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        torch.set_num_threads(1)
        def compute(seconds):
            began = time.process_time()
            while time.process_time() < began + seconds:
                pass
        def collate(rows):
            compute(0.02)
            return torch.utils.data.default_collate(rows)
        requests = mp.Queue()
        server = mp.Process(target=lambda: requests.get())
        server.start()
        with mp.Pool(2) as pool:
            pool.map(compute, [1.6, 0.1])
        loader = DataLoader(TensorDataset(torch.ones(320, 1000)), 32, num_workers=2, collate_fn=collate, persistent_workers=True)
        for epoch in range(4):
            # A loop with no work of its own does wait for its loader, for long on a busy machine.
            assert len([compute(0.04) for batch in loader]) == 10
        requests.put(None)
        server.join()
        mp.Process(target=stick, daemon=True).start()
        for child in mp.active_children():
            if "Loader" not in child.name:
                child.terminate()
    """)
    assert any_kernel.value("mpnb.status()['findings']") == [] and not cell.output


def test_stalled(kernel):
    cell = kernel.run("""
        %config Mpnb.stall_after = 0.5
        def wait_for_ever():
            threading.Event().wait()
        pool = mp.Pool(1)
        pool.apply_async(wait_for_ever)
        until(codes)
    """)
    assert kernel.value("codes(), mpnb.status()['workers'][0]['state']") == (["stalled"], "stalled")
    kernel.wait_for_output(cell, "in wait_for_ever")


def test_oversubscribed(kernel):
    kernel.run("""
        from mpnb.system.machine import cores
        def spin(_):
            while True:
                pass
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with mp.Pool(cores() * 3) as pool:
            pool.map_async(spin, range(cores() * 3), 1)
            assert until(codes) == ["oversubscribed"]
    """)


def test_a_thread_count_that_cannot_fit_is_oversubscribed(kernel):
    kernel.run(
        "get_ipython().run_line_magic('config', f'Mpnb.threads_per_worker = {os.cpu_count() * 4}')"
    )
    assert "oversubscribed" in kernel.run("mp.Pool(2).terminate()").output


@needs_torch
def test_memory_growing_and_workers_slower_than_none(kernel):
    kernel.run("""
        from torch.utils.data import DataLoader
        class Hoarder:
            kept = []
            def __len__(self):
                return 4
            def __getitem__(self, index):
                self.kept.append(b"x" * 10_000_000)
                time.sleep(0.02)
                return index
        loader = DataLoader(Hoarder(), num_workers=1, persistent_workers=True)
        for epoch in range(3):
            list(loader)
    """)
    if kernel.value("mpnb.status()['workers'][0]['memory_bytes']"):  # Wine does not say.
        assert kernel.value("codes()") == ["memory_growing"]
    kernel.run("""
        %config Mpnb.warm_start = False
        until(lambda: list(DataLoader(range(4), num_workers=1)) and "workers_slower_than_none" in codes())
    """)


@needs_torch
def test_a_dataset_in_which_every_sample_fails_raises(kernel):
    kernel.run("""
        %config Mpnb.skip_bad_samples = True
        from torch.utils.data import DataLoader, Subset
        class Bad:
            def __init__(self, good):
                self.good = good
            def __len__(self):
                return 6
            def __getitem__(self, index):
                if index not in self.good:
                    raise OSError(f"unreadable {index}")
                return index
        for workers in 0, 2:
            assert type(error_of(list, DataLoader(Bad([]), 2, num_workers=workers))) is OSError
            batches = DataLoader(Subset(Bad([2, 5]), range(6)), 2, num_workers=workers)
            assert [batch.tolist() for batch in batches] == [[2], [5]]
        assert "sample_skipped" in codes()
    """)


@posix_only
@needs_torch
def test_fork_after_cuda():
    """With no GPU here, torch is told that its fork came after CUDA; the error is torch's own."""
    with Kernel("fork") as kernel:
        kernel.run(
            PRELUDE + "import torch\ntorch.cuda._is_in_bad_fork = lambda: os.getpid() != KERNEL"
        )
        assert kernel.value("mp.Pool(1).apply(abs, (-1,)), codes()") == (1, [])
        assert "%mpnb method spawn" in kernel.fail("mp.Pool(1).apply(torch.cuda.init)").output
        assert kernel.value("codes()") == ["fork_after_cuda"]


@linux_only
def test_out_of_memory_under_a_limit(kernel):
    kernel.run("""
        import resource
        def greedy():
            resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
            return bytearray(2 << 30)
        assert type(error_of(mp.Pool(1).apply, greedy)) is MemoryError and codes() == ["out_of_memory"]
    """)
