"""The choice of transport, and real crossings on devices that need no hardware."""

import pytest

from mpnb.pytorch.devices import exportable_memory, landing_index, transport
from tests.kernel import PRELUDE, Kernel, needs_torch


@pytest.mark.parametrize(
    ("platform", "device_type", "details", "expected"),
    [
        ("linux", "cuda", {}, "cuda_ipc"),
        ("windows", "cuda", {}, "host_copy"),
        ("wsl", "cuda", {}, "host_copy"),
        ("jetson", "cuda", {}, "host_copy"),
        ("macos", "mps", {}, "host_copy"),
        ("linux", "xpu", {}, "host_copy"),
        ("linux", "lazy", {"setting": "ipc"}, "host_copy"),
        ("linux", "cuda", {"from_kernel": False}, "host_copy"),
        ("linux", "cuda", {"from_kernel": False, "setting": "ipc"}, "host_copy"),
        ("linux", "cuda", {"renumbered": True}, "host_copy"),
        ("linux", "cuda", {"setting": "host"}, "host_copy"),
        ("wsl", "cuda", {"setting": "ipc"}, "cuda_ipc"),
        ("linux", "cuda", {"handed_over": False}, "host_copy"),
        ("linux", "cuda", {"handed_over": False, "setting": "ipc"}, "host_copy"),
        ("linux", "cuda", {"is_exportable": lambda: False}, "host_copy"),
    ],
)
def test_transport(platform, device_type, details, expected):
    details = {"from_kernel": True, "setting": "auto"} | details
    assert transport(platform=platform, device_type=device_type, **details) == expected


@pytest.mark.parametrize(
    ("backend", "address", "expected"),
    [
        ("native", 100, True),
        ("native", 200, False),
        ("native", 900, False),
        ("cudaMallocAsync", 100, False),
    ],
)
def test_exportable_memory(backend, address, expected):
    segments = [{"address": n, "total_size": 100, "is_expandable": n == 200} for n in (100, 200)]
    spans = exportable_memory(backend, lambda: segments)
    assert bool(spans.holding(address, address + 50)) is expected


@pytest.mark.parametrize(
    ("index", "sender", "receiver", "expected"),
    [
        (1, None, None, 1),
        (2, None, "2", 0),
        (1, None, "5", 0),
        (0, "3", None, 3),
        (0, "5", "2,5", 1),
        (0, "GPU-ab", None, 0),
    ],
)
def test_landing_index(index, sender, receiver, expected):
    assert landing_index(index, sender, receiver) == expected


EVERY_DIRECTION = """
    import torch
    def on_device(value):
        return torch.full((2, 3), float(value)).to(DEVICE).t()
    def read(tensor):
        return tensor.device.type, tuple(tensor.shape), tensor.sum().item() / 6
    held = torch.nn.Parameter(on_device(1))
    held.grad, held.note = on_device(2), "kept"
    def look(argument):
        return read(held), read(held.grad), held.note, read(argument), on_device(4)
    def relay(inbox, outbox):
        outbox.put(inbox.get() + 1)
    expected = lambda value: (DEVICE, (3, 2), value)
    with mp.Pool(1) as pool:
        *seen, result = pool.apply(look, (on_device(3),))
    assert [*seen, read(result)] == [expected(1), expected(2), "kept", expected(3), expected(4)], seen
    inbox, outbox = mp.Queue(), mp.Queue()
    process = mp.Process(target=relay, args=(inbox, outbox))
    process.start()
    inbox.put(on_device(5))
    process.join()
    assert read(outbox.get()) == expected(6) and read(held) == expected(1)
    rows = {(row["path"], row["direction"]): row["transport"] for row in mpnb.status()["tensors"]}
    assert rows["argument", "to_worker"] == rows["item", "to_worker"] == DOWN
    assert rows["held", "to_worker"] == rows["result[4]", "from_worker"] == rows["item", "from_worker"] == "host_copy"
"""
LAZY = "import torch._lazy.ts_backend\ntorch._lazy.ts_backend.init()"


@needs_torch
def test_lazy_tensors_cross_in_every_direction(kernel):
    kernel.run(f"%%spawn_safe --setup\n{LAZY}\nDEVICE, DOWN = 'lazy', 'host_copy'")
    kernel.run(EVERY_DIRECTION)


@needs_torch
def test_a_device_that_the_worker_lacks_is_an_error_that_says_so(kernel):
    kernel.run(LAZY)
    error = kernel.fail("mp.Pool(1).apply(len, (torch.ones(2).to('lazy'),))").error
    assert "A tensor on lazy:0 cannot arrive: the worker does not have that device" in error


@pytest.fixture(scope="module")
def on_fake_device(fake_device):
    with Kernel(env=fake_device) as kernel:
        kernel.run(PRELUDE)
        kernel.run(
            "%%spawn_safe --setup\nimport fakedev, torch\nDEVICE, DOWN = 'fake', 'host_copy'"
        )
        yield kernel


def test_storages_cross_in_every_direction(on_fake_device):
    on_fake_device.run(EVERY_DIRECTION)


def test_only_what_is_handed_over_may_be_shared(on_fake_device):
    """Each tensor has its own length, and the choice of transport is watched as it is made."""
    on_fake_device.run("""
        from unittest import mock
        from torch.utils.data import DataLoader, TensorDataset
        from mpnb.pytorch import devices, storages
        seen, ones = {}, lambda n: torch.ones(n, dtype=torch.uint8).to("fake")
        def watch(pickler, storage, stock=storages._device_transport):
            with mock.patch.object(devices, "transport", wraps=devices.transport) as choice:
                chosen = stock(pickler, storage)
            seen[storage.nbytes()] = choice.call_args.kwargs["handed_over"]
            return chosen
        kept = ones(1)
        with mock.patch.object(storages, "_device_transport", watch), mp.Pool(1) as pool:
            assert pool.apply(lambda given: len(kept) + len(given), [ones(2)]) == 3
            (process := mp.Process(target=len, args=[ones(3)])).start(), process.join()
            assert list(DataLoader(TensorDataset(ones(4)), 4, num_workers=1, collate_fn=len)) == [4]
            assert mpnb.launch(len, ones(5), nprocs=1) == [5]
        assert seen == {1: False, 2: True, 3: True, 4: True, 5: False}, seen
    """)


def test_a_batch_on_a_device_needs_no_shared_storage(on_fake_device):
    """Up to torch 2.10, `default_collate` asks for it, and MPS and XPU are given the CPU's."""
    on_fake_device.run("""
        def collate(samples):
            torch.UntypedStorage._new_shared = classmethod(lambda cls, size, device: cls._new_using_fd_cpu(size))
            storage = samples[0]._typed_storage()._new_shared(6, device=samples[0].device)
            return str(storage.device), storage._size()
        samples = [torch.ones(3).to("fake")] * 2
        loader = torch.utils.data.DataLoader(samples, 2, num_workers=1, collate_fn=collate)
        assert list(loader) == [("fake:0", 6)]
    """)


def test_a_loan_that_is_read_where_it_was_made_is_the_object_itself(kernel):
    kernel.run("""
        import pickle
        from mpnb.serialize import loans
        from mpnb.state.payloads import QueuePickler
        class Memory: pass
        pickler, memory = QueuePickler(None, "item"), Memory()
        ticket = pickle.dumps(loans.lend(pickler, memory, divmod))
        assert pickle.loads(ticket) is memory
    """)
