"""The snapshot, workers' output, and `doctor`."""

import sys

from tests.kernel import Kernel, linux_only, needs_torch


@needs_torch
def test_every_kind_of_worker_is_listed_and_no_helper(any_kernel):
    any_kernel.run("""
        import json, torch
        from torch.utils.data import DataLoader
        def describe(weights):
            return {"doubled": weights * 2}
        manager, pool, executor = mp.Manager(), mp.Pool(1), Executor(1)
        pool.apply(describe, (torch.ones(2, 3),)), executor.submit(abs, 1).result()
        process = mp.Process(target=sys.exit, args=(3,))
        process.start(), process.join()
        list(DataLoader(torch.ones(4, 2), 2, num_workers=1))
        snapshot = json.loads(json.dumps(mpnb.status()))
    """)
    snapshot = any_kernel.value("snapshot")
    assert [
        (w["kind"], w["task"], w["tasks_done"], w["exit_code"]) for w in snapshot["workers"]
    ] == [
        ("pool", "describe", 1, None),
        ("executor", "abs", 1, None),
        ("process", "exit", 1, 3),
        ("loader", "Tensor batch", 2, 0),
    ]
    rows = {
        t["path"]: (t["direction"], t["transport"], t["shape"], t["count"])
        for t in snapshot["tensors"]
    }
    assert rows["weights"] == ("to_worker", "shared_memory", [2, 3], 1)
    assert rows["result['doubled']"] == ("from_worker", "copy", [2, 3], 1)
    assert rows["batch"] == ("from_worker", "copy", [2, 2], 2)
    assert "result['doubled']" in any_kernel.run("%mpnb status").output


@linux_only
def test_memory_is_what_the_worker_alone_holds(any_kernel):
    any_kernel.run("""
        import numpy as np
        table = np.ones(30_000_000)
        pool = mp.Pool(1)
        assert pool.apply(lambda: table.sum()) == 30_000_000
        assert mpnb.status()["workers"][0]["memory_bytes"] < 120e6
        pool.apply(lambda: table.fill(2))
        until(lambda: mpnb.status()["workers"][0]["memory_bytes"] > 240e6)
        assert table[0] == 1
    """)


def test_gpu_memory_comes_from_nvml(kernel):
    """A stand-in for the driver's library, since there is no GPU to ask."""
    (kernel.folder / "pynvml.py").write_text(
        "import types\nNVMLError = OSError\nusers = []\nnvmlInit = lambda: None\n"
        "nvmlDeviceGetCount = lambda: 2\nnvmlDeviceGetHandleByIndex = lambda index: index\n"
        "nvmlDeviceGetComputeRunningProcesses = lambda device: "
        "[types.SimpleNamespace(pid=pid, usedGpuMemory=100 + device) for pid in users]\n"
    )
    kernel.run(
        "sys.path.insert(0, os.getcwd())\nimport pynvml\npool = mp.Pool(1)\npynvml.users.append(pool.apply(os.getpid))"
    )
    assert kernel.value("mpnb.status()['workers'][0]['gpu_memory_bytes']") == 201


def test_late_output_goes_to_the_cell_that_gave_the_work(any_kernel):
    giver = any_kernel.run(
        "pool = mp.Pool(1)\npending = pool.apply_async(lambda: (until(Path('go').exists), print('late')))"
    )
    waiter = any_kernel.run(
        "Path('go').touch()\npending.get()\npool.apply(print, ('mine',), {'end': ''})\nprint(' after')"
    )
    assert (giver.output, waiter.output) == ("late\n", "mine after\n")


def test_capture_takes_workers_output_too(shared):
    assert not shared.run("%%capture caught\nmp.Pool(1).apply(print, ('inside',))").output
    assert shared.value("caught.stdout") == "inside\n"


def test_a_flood_is_cut_and_says_so(shared):
    cell = shared.run("""
        def flood():
            for n in range(1_000_000):
                print("line", n)
        mp.Pool(1).apply(flood)
    """)
    assert len(cell.output) < 4_000_000 and cell.output.endswith("line 999999\n")
    cut = [int(part.split()[0].replace(",", "")) for part in cell.output.split("; cut ")[1:]]
    assert sum(cut) + cell.output.count("line ") == 1_000_000


def test_a_progress_bar_stays_on_one_line(shared):
    cell = shared.run("""
        def bar():
            for n in range(50_001):
                print(f"\\r{n}", end="", file=sys.stderr)
        mp.Pool(1).apply(bar)
    """)
    assert cell.output.endswith("\r50000") and "\n" not in cell.output and len(cell.output) < 50_000


def test_doctor_makes_a_round_trip_and_keeps_secrets():
    with Kernel(env={"API_TOKEN": "hunter2", "OMP_NUM_THREADS": "3"}) as kernel:
        report = {
            line[:21].strip(): line[22:] for line in kernel.run("%mpnb doctor").output.splitlines()
        }
    assert report["round trip"].startswith("ok, to worker") and report["start method"] == "spawn"
    assert report["OMP_NUM_THREADS"] == "3" and "hunter2" not in str(report)
    assert report["python"].startswith(sys.version.split()[0])
    assert {
        "torch",
        "cores",
        "memory limit",
        "shared memory",
        "open-file limit",
        "OpenMP runtimes",
        "devices",
    } <= report.keys()
