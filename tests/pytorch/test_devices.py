"""The choice of transport, real crossings on the `lazy` device, and on CUDA where there is one."""

import subprocess
import sys

import pytest

from mpnb.pytorch.devices import landing_index, transport
from tests.kernel import needs_torch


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
    ],
)
def test_transport(platform, device_type, details, expected):
    details = {"from_kernel": True, "setting": "auto"} | details
    assert transport(platform=platform, device_type=device_type, **details) == expected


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
    assert rows["held", "to_worker"] == rows["argument", "to_worker"] == rows["item", "to_worker"] == DOWN
    assert rows["result[4]", "from_worker"] == rows["item", "from_worker"] == "host_copy"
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
def cuda():
    ask = "import torch; raise SystemExit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", ask], capture_output=True).returncode:
        pytest.skip("needs a CUDA GPU")


@pytest.mark.parametrize("setting", ["auto", "host"])
def test_cuda_tensors_cross_in_every_direction(cuda, kernel, setting):
    kernel.run(f"""
        %config Mpnb.device_transport = {setting!r}
        from mpnb.system.machine import platform_kind
        DEVICE = "cuda"
        DOWN = "cuda_ipc" if ({setting!r}, platform_kind()) == ("auto", "linux") else "host_copy"
    """)
    kernel.run(EVERY_DIRECTION)
    kernel.run("""
        def views():
            base = torch.arange(6.0, device="cuda")
            return base, base[2:]
        base, view = mp.Pool(1).apply(views)
        base[2] = -1
        assert view.is_cuda and view[0] == -1
    """)


def test_cuda_statistics_reach_every_loader_worker(cuda, kernel):
    kernel.run("""
        import torch
        from torch.utils.data import DataLoader
        std = torch.tensor([2.0], device="cuda")
        loader = DataLoader(range(4), num_workers=2, collate_fn=lambda rows: (rows[0] / std).item())
        assert list(loader) == list(loader) == [0, 0.5, 1, 1.5] and std.item() == 2
    """)
