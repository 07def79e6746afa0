"""What only a CUDA GPU can show. `python run.py gpu` runs these."""

import subprocess
import sys

import pytest

from tests.kernel import PRELUDE, Kernel, linux_only
from tests.pytorch.test_devices import EVERY_DIRECTION

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cuda")]

HAS_CONTEXT = "torch._C._cuda_hasPrimaryContext(0)"


@pytest.fixture(scope="module")
def cuda():
    ask = "import torch; raise SystemExit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", ask], capture_output=True).returncode:
        pytest.skip("needs a CUDA GPU")


@pytest.mark.parametrize(
    ("setting", "allocator"),
    [
        ("auto", ""),
        ("host", ""),
        ("auto", "expandable_segments:True"),
        ("auto", "backend:cudaMallocAsync"),
    ],
)
def test_tensors_cross_in_every_direction(setting, allocator):
    with Kernel(env={"PYTORCH_CUDA_ALLOC_CONF": allocator}) as kernel:
        kernel.run(PRELUDE)
        kernel.run(f"""
            %config Mpnb.device_transport = {setting!r}
            from mpnb.system.machine import platform_kind
            DEVICE = "cuda"
            DOWN = "cuda_ipc" if {(setting, allocator) == ("auto", "")} and platform_kind() == "linux" else "host_copy"
        """)
        kernel.run(EVERY_DIRECTION)


def test_views_and_a_trained_model_come_back_from_a_pool(kernel):
    kernel.run("""
        import torch
        def train():
            base, model = torch.arange(6.0, device="cuda"), torch.nn.Linear(1, 1).cuda()
            optimizer, x = torch.optim.SGD(model.parameters(), 0.2), torch.linspace(-1, 1, 9).cuda()[:, None]
            for _ in range(200):
                optimizer.zero_grad(), (model(x) - 2 * x).square().mean().backward(), optimizer.step()
            return base, base[2:], model
        with mp.Pool(1) as pool:
            base, view, model = pool.apply(train)
        base[2] = -1
        assert view.is_cuda and view[0] == -1
        assert model.weight.is_cuda and abs(model.weight.item() - 2) < 1e-3
    """)


def test_statistics_reach_every_loader_worker(kernel):
    kernel.run("""
        import torch
        from torch.utils.data import DataLoader
        std = torch.tensor([2.0], device="cuda")
        loader = DataLoader(range(4), num_workers=2, collate_fn=lambda rows: (rows[0] / std).item())
        assert list(loader) == list(loader) == [0, 0.5, 1, 1.5] and std.item() == 2
    """)


def test_a_queue_item_can_be_read_where_it_was_put(kernel):
    kernel.run("""
        import torch
        (queue := mp.Queue()).put(torch.arange(3, device="cuda"))
        assert (item := queue.get()).is_cuda and item.tolist() == [0, 1, 2]
    """)


def test_ranks_start_after_cuda_and_have_weights_of_their_own(kernel):
    kernel.run("""
        import torch, torch.distributed as dist
        held, given = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda")
        def train(weights):
            dist.init_process_group("gloo")
            held.add_(dist.get_rank() + 1), weights.add_(dist.get_rank() + 1), torch.cuda.synchronize()
            dist.barrier()
            return held.item(), weights.item()
        assert mpnb.launch(train, given, nprocs=2) == [(1, 1), (2, 2)]
        assert held.item() == given.item() == 0
    """)


@linux_only
def test_watching_reads_nvml_and_makes_no_context_here_or_in_the_template(kernel):
    pytest.importorskip("pynvml")
    kernel.run("import multiprocessing, torch")
    kernel.wait_until_warm()
    kernel.run(f"""
        from mpnb.monitor import gauges
        def allocate():
            global block
            had_context, block = {HAS_CONTEXT}, torch.ones(1 << 28, dtype=torch.uint8, device="cuda")
            return had_context, os.getpid(), os.getppid()
        pool = mp.Pool(1)
        had_context, pid, parent = pool.apply(allocate)
        status, by_pid = mpnb.status(), gauges.gpu_memory_by_pid()
        assert not had_context and parent in [helper["pid"] for helper in status["helpers"]]
        assert gauges.gpus() and not {HAS_CONTEXT} and not {{KERNEL, parent}} & by_pid.keys()
        shown = status["workers"][-1]["gpu_memory_bytes"]
        assert shown >= 1 << 28 if pid in by_pid else shown is None  # A container has other pids.
    """)
