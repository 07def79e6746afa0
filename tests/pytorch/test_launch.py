"""`mpnb.launch`, on one machine and with two kernels as two machines."""

import contextlib
import ipaddress
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.kernel import Kernel, running, wait_until, with_path

pytest.importorskip("torch")

PRELUDE = """
import os, signal, sys, time
from pathlib import Path
import torch
import torch.distributed as dist
import mpnb

def rank():
    return int(os.environ["RANK"])

def total():
    dist.init_process_group("gloo")
    value = torch.tensor(rank() + 1)
    dist.all_reduce(value)
    return value.item()

def linger():
    total()
    Path(f"{rank()}.tmp").write_text(str(os.getpid()))
    Path(f"{rank()}.tmp").rename(f"{rank()}.pid")
    while True:
        dist.barrier()
        time.sleep(0.05)

def fail_once():
    value = total()
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.barrier()
    if rank() == 1 and not restarts:
        raise OSError("a passing fault")
    return value, restarts
"""

TRAINING = """
import torch
import torch.distributed as dist

def fit(wrap=lambda model: model, part=0, parts=1):
    torch.manual_seed(0)
    x, y = torch.randn(16, 3).double(), torch.randn(16, 1).double()
    model = torch.nn.Linear(3, 1).double()
    wrapped = wrap(model)
    for _ in range(5):
        model.zero_grad()
        (wrapped(x[part::parts]) - y[part::parts]).square().mean().backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
    return model.weight[0].tolist()

def train():
    dist.init_process_group("gloo")
    weights = fit(torch.nn.parallel.DistributedDataParallel, dist.get_rank(), dist.get_world_size())
    dist.barrier()
    dist.destroy_process_group()
    return weights
"""


def prepared_kernel():
    with Kernel() as started:
        started.run(PRELUDE)
        started.own_ports = {c.laddr.port for c in started.process.net_connections("tcp")}
        yield started


first = pytest.fixture(prepared_kernel, scope="module", name="first")
second = pytest.fixture(prepared_kernel, scope="module", name="second")


@pytest.fixture
def node(first):
    """One kernel serves many tests, which shows that a launch leaves it fit for the next."""
    yield first
    assert_tidy(first)


@pytest.fixture
def nodes(node, second):
    yield node, second
    assert_tidy(second)


def assert_tidy(kernel):
    for path in kernel.folder.glob("*.pid"):
        path.unlink()
    assert kernel.value("__import__('multiprocessing').active_children()") == []
    states = kernel.value("[w['state'] for w in mpnb.status()['workers']]")
    assert set(states) <= {"exited", "crashed"}
    assert kernel.value("'RANK' in os.environ or dist.is_initialized()") is False
    if sys.platform == "linux":
        assert listening(kernel) == []


def listening(kernel):
    found = []
    for process in kernel.process, *kernel.descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [c.laddr for c in process.net_connections("tcp") if c.status == "LISTEN"]
    return [ip for ip, port in found if port not in kernel.own_ports]


def assert_only_loopback(kernel):
    addresses = [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in listening(kernel)]
    assert addresses and all(address.is_loopback for address in addresses)


def lingering(kernel, ranks):
    paths = [kernel.folder / f"{rank}.pid" for rank in ranks]
    wait_until(lambda: all(path.exists() for path in paths), timeout=120)
    return [psutil.Process(int(path.read_text())) for path in paths]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_on(kernels, function, *, numbered=True, port=None, **options):
    options = {"nprocs": 1, "nnodes": 2, **options}
    options["rdzv_endpoint"] = f"127.0.0.1:{port or free_port()}"
    return [
        kernel.start(
            f"results = mpnb.launch({function}, node_rank={i if numbered else None}, **{options})"
        )
        for i, kernel in enumerate(kernels)
    ]


def errors(kernels, cells):
    return [kernel.finish(cell).error for kernel, cell in zip(kernels, cells, strict=True)]


def test_ranks_get_torchruns_variables_and_labelled_output(node):
    cell = node.run("""
        def look():
            print("hello from", rank())
            return dict(os.environ)
        seen = mpnb.launch(look, nprocs=2)
    """)
    assert "[rank 0] hello from 0" in cell.output and "[rank 1] hello from 1" in cell.output
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR"
    values = node.value(f"[seen[1][name] for name in {names.split()}]")
    assert values == ["1", "1", "2", "2", "0", "127.0.0.1"]
    shown = node.value("[(w['name'], w['kind'], w['task']) for w in mpnb.status()['workers']]")
    assert {("rank 0", "rank", "look"), ("rank 1", "rank", "look")} <= set(shown)


def test_each_rank_has_its_own_arguments_and_may_start_workers(node):
    node.run("""
        def bump(counts):
            counts += rank() + 1
            loader = torch.utils.data.DataLoader([1, 2], num_workers=1, collate_fn=lambda b: b[0])
            return counts.item(), list(loader)
        counts = torch.zeros(())
    """)
    assert node.value("mpnb.launch(bump, counts, nprocs=2)") == [(1, [1, 2]), (2, [1, 2])]
    assert node.value("counts.item()") == 0


def test_the_cause_is_raised_and_not_its_echo(node):
    cell = node.fail("""
        def tidy():
            total()
            try:
                if rank() == 1:
                    raise KeyError("shard")
                dist.barrier()
            finally:
                dist.destroy_process_group()
                time.sleep(0.5 * rank())  # So that the broken barrier is reported first.
        mpnb.launch(tidy, nprocs=2)
    """)
    assert cell.error == "KeyError: 'shard'"
    assert "rank 1" in cell.traceback and 'raise KeyError("shard")' in cell.traceback


def test_a_rank_that_returns_early_does_not_leave_the_others_waiting(node):
    cell = node.fail("mpnb.launch(lambda: total() and rank() and dist.barrier(), nprocs=2)")
    assert "rank 1" in cell.traceback


def test_a_killed_rank_is_named_and_nothing_listens_beyond_loopback(node):
    cell = node.start("mpnb.launch(linger, nprocs=2)")
    ranks = lingering(node, [0, 1])
    assert_only_loopback(node)
    ranks[1].kill()
    assert node.finish(cell).error.startswith(f"WorkerCrash: rank 1 (pid {ranks[1].pid}) died")
    assert not running(ranks[0])


def test_exit_codes(node):
    assert node.value("mpnb.launch(sys.exit, 0, nprocs=1)") == [None]
    assert "sys.exit(3)" in node.fail("mpnb.launch(sys.exit, 3, nprocs=1)").error
    assert "exit code 77" in node.fail("mpnb.launch(os._exit, 77, nprocs=1)").error


def test_interrupt_ends_the_ranks_and_works_afterwards(node):
    cell = node.start("mpnb.launch(linger, nprocs=2, max_restarts=3)")
    ranks = lingering(node, [0, 1])
    node.manager.interrupt_kernel()
    assert node.finish(cell, 15).error.startswith("KeyboardInterrupt")
    assert "Traceback" not in cell.output and not any(map(running, ranks))
    assert node.value("mpnb.launch(total, nprocs=2)") == [3, 3]
    cell = node.start("Path('waiting.pid').touch()\nwhile True: time.sleep(0.05)")
    wait_until((node.folder / "waiting.pid").exists)
    node.manager.interrupt_kernel()
    assert node.finish(cell, 15).error.startswith("KeyboardInterrupt")


def test_stop_ends_a_launch_for_good(node):
    cell = node.start("""
        import threading
        from mpnb.monitor.actions import stop

        def stop_once_begun():
            while not Path("1.pid").exists():
                time.sleep(0.02)
            stop()

        threading.Thread(target=stop_once_begun).start()
        mpnb.launch(linger, nprocs=2, max_restarts=3)
    """)
    assert "was stopped by the user" in node.finish(cell).error
    assert "again" not in cell.output


def test_restarts(node):
    cell = node.run("results = mpnb.launch(fail_once, nprocs=2, max_restarts=1)")
    assert "rank 1 raised OSError: a passing fault" in cell.output
    assert node.value("results") == [(3, 1), (3, 1)]
    assert node.fail("mpnb.launch(fail_once, nprocs=2)").error == "OSError: a passing fault"


def test_what_cannot_cross_is_named(node):
    cell = node.fail("mpnb.launch(lambda rows: 1, sys._getframe(), nprocs=2)")
    assert cell.error.startswith("TransferError: rows")
    cell = node.fail("mpnb.launch(lambda: (n for n in [1]), nprocs=1)")
    assert cell.error.startswith("TransferError: result")


def test_the_fallback_is_one_rank_in_the_kernel(node):
    for _ in range(2):
        node.run("%%single_process\nseen = mpnb.launch(lambda: (total(), os.getpid()), nprocs=4)")
        assert node.value("seen == [(1, os.getpid())]")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("3", "TypeError: launch takes a function"),
        ("total, nprocs=0", "ValueError: nprocs must be at least 1"),
        ("total, nprocs='2'", "TypeError: nprocs must be a whole number"),
        ("total, rdzv_timeout=0", "ValueError: rdzv_timeout must be"),
        ("total, nnodes=2", "ValueError: With nnodes > 1, rdzv_endpoint"),
        ("total, nnodes=2, rdzv_endpoint='localhost:x'", "ValueError: With nnodes > 1"),
        ("total, nnodes=2, node_rank=2", "ValueError: node_rank must be less"),
    ],
)
def test_bad_options(node, arguments, complaint):
    assert node.fail(f"mpnb.launch({arguments})").error.startswith(complaint)


def test_a_spawn_safe_module_runs_unchanged_under_torchrun(node, tmp_path):
    main = "import mpnb\nresults = mpnb.launch(train, nprocs=2)\nprint('weights', results[0])"
    node.run(f"%%spawn_safe ddp_job\n{TRAINING}\n{main}")
    weights = node.value("results[0]")
    assert weights == pytest.approx(node.value("fit()"))
    file = node.value("__import__('ddp_job').__file__")
    # Given this store, torchrun's rendezvous shares it, and opens none on other interfaces.
    torchrun = """
        import os, sys
        from torch.distributed.run import main
        from mpnb.pytorch import stores
        store = stores.open_store(stores.LOOPBACK)
        os.environ["GLOO_SOCKET_IFNAME"] = stores._loopback_interface()
        address = ["--master-addr=127.0.0.1", f"--master-port={store.port}"]
        main(["--nproc-per-node=2", *address, sys.argv[1]])
    """
    command = [sys.executable, "-c", textwrap.dedent(torchrun), file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(str(weights)) == 2


def test_a_script_needs_neither_the_extension_nor_a_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"{PRELUDE}\nprint('totals', mpnb.launch(total, nprocs=2))")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=150)
    assert done.stdout.count("totals [3, 3]") == 1, done.stderr


def test_two_nodes_reach_the_weights_of_one_process(nodes):
    for kernel in nodes:
        kernel.run(TRAINING)
    assert errors(nodes, start_on(nodes, "train", nprocs=2)) == ["", ""]
    expected = pytest.approx(nodes[0].value("fit()"))
    assert [kernel.value("results") for kernel in nodes] == [[expected] * 2] * 2


@pytest.mark.parametrize("numbered", [True, False])
def test_two_nodes_start_again_together(nodes, numbered):
    cells = start_on(nodes, "fail_once", numbered=numbered, max_restarts=1)
    assert errors(nodes, cells) == ["", ""]
    assert [kernel.value("results") for kernel in nodes] == [[(3, 1)]] * 2
    assert all("a passing fault" in cell.output for cell in cells)


def test_killing_a_rank_ends_both_nodes_and_frees_the_endpoint(nodes):
    port = free_port()
    cells = start_on(nodes, "linger", nprocs=2, port=port)
    ranks = lingering(nodes[0], [0, 1]) + lingering(nodes[1], [2, 3])
    for kernel in nodes:
        assert_only_loopback(kernel)
    ranks[3].kill()
    for error in errors(nodes, cells):
        assert error.startswith("WorkerCrash") and f"rank 3 (pid {ranks[3].pid}) died" in error
    assert not any(map(running, ranks))
    here, there = errors(nodes, start_on(nodes, "fail_once", port=port))
    assert here.startswith("WorkerCrash: On node 1, rank 1 raised OSError: a passing fault")
    assert there == "OSError: a passing fault"


@pytest.mark.parametrize("interrupted", [0, 1])
def test_interrupting_one_node_ends_the_other(nodes, interrupted):
    cells = start_on(nodes, "linger", max_restarts=2)
    lingering(nodes[interrupted], [interrupted])
    nodes[interrupted].manager.interrupt_kernel()
    seen = errors(nodes, cells)
    assert seen[interrupted].startswith("KeyboardInterrupt")
    assert seen[1 - interrupted].startswith("WorkerCrash")
    assert any(cause in seen[1 - interrupted] for cause in ("Interrupt", "interrupted", "has gone"))


@pytest.mark.parametrize(("lost", "complaint"), [(0, "has gone"), (1, "node 1 went silent")])
def test_a_lost_kernel_ends_the_other_node(node, lost, complaint):
    with Kernel() as doomed:
        doomed.run(PRELUDE)
        cells = start_on([node, doomed] if lost else [doomed, node], "linger", max_restarts=1)
        lingering(doomed, [lost])
    error = node.finish(cells[1 - lost], 90).error
    assert error.startswith("WorkerCrash") and complaint in error


def test_a_node_that_waits_alone_times_out_or_is_interrupted(node):
    [cell] = start_on([node], "total", rdzv_timeout=1)
    assert "The 2 nodes did not meet" in node.finish(cell).error
    [cell] = start_on([node], "total")
    wait_until(lambda: listening(node), timeout=120)
    node.manager.interrupt_kernel()
    assert node.finish(cell, 15).error.startswith("KeyboardInterrupt")


def test_a_taken_port_is_reported(node):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        [cell] = start_on([node], "total", port=taken.getsockname()[1])
        assert "Node 0 cannot listen" in node.finish(cell).error


def test_nothing_in_the_store_is_unpickled(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(  # So that it hears the agents too.
        "import sys\n"
        "def note(event, what):\n"
        "    if event == 'pickle.find_class':\n"
        "        with open(__file__ + '.found', 'a') as file: print(what[0], file=file)\n"
        "sys.addaudithook(note)"
    )
    with Kernel(env=with_path(tmp_path)) as one, Kernel(env=with_path(tmp_path)) as other:
        nodes = one, other
        for kernel in nodes:
            kernel.run(PRELUDE)
        assert errors(nodes, start_on(nodes, "total", numbered=False)) == ["", ""]
        assert [kernel.value("results") for kernel in nodes] == [[3], [3]]
    found = set((tmp_path / "sitecustomize.py.found").read_text().split())
    assert "mpnb.pytorch.cluster" in found
    assert not [name for name in found if name.startswith("torch.distributed")]
