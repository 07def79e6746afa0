"""The table that `%mpnb status` prints, and that a saved dashboard is."""

import mpnb
from mpnb.monitor import render_text


def table(**fields):
    empty = dict.fromkeys(["workers", "jobs", "tensors", "tensors_cut", "findings"], ())
    text = render_text({**mpnb.status(), **empty, **fields})
    return [" ".join(line.split()) for line in text.splitlines()]


def job(function, state, **fields):
    counts = {"done": 4, "failed": 0, "total": 4, "started": 10.0, "ended": 12.5}
    unknown = dict.fromkeys(["rate", "eta_seconds", "waiting_share"])
    rest = {"kind": "pool", "restored": 0, "cell": 3, "in_kernel": False, "slowest": []}
    return {"function": function, "state": state, **counts, **unknown, **rest, **fields}


def tensor(owner, rest, size, device="cpu"):
    route = {"source_device": device, "target_device": device, "transport": "copy"}
    layout = {"shape": [size], "dtype": "uint8", "bytes": size, "count": 1}
    return {"owner": owner, "path": owner + rest, "direction": "to_worker", **route, **layout}


def test_running_jobs_come_first_and_old_ones_are_counted():
    sweep = {"done": 370, "failed": 1, "total": 1000, "rate": 0.25, "eta_seconds": 2516}
    slow = {"waiting_share": 0.62, "slowest": [{"sample": "sample 7", "seconds": 0.6}]}
    lines = table(
        jobs=[
            job("simulate", "running", **sweep),
            *[job("old", "done")] * 6,
            job("loader", "stopped", total=None, **slow),
            job("retry", "running", in_kernel=True, done=0, total=0),
        ]
    )
    start = lines.index("Job Cell State Progress Done Failed Rate Time")
    assert lines[start + 1 : start + 5] == [
        "simulate 3 running [##x.......] 370/1,000 1 15/min 42 min left",
        "retry 3 running in the kernel 0/0 0",
        "loader 3 stopped 4 0 took 2.5 s",
        "old 3 done [##########] 4/4 0 took 2.5 s",
    ]
    assert lines[start + 8 : start + 11] == [
        "…and 2 that finished earlier",
        "loader: 62% of the loop was spent waiting for data. Slowest:",
        "600 ms sample 7",
    ]


def test_large_owner_hides_neither_a_device_tensor_nor_its_own_size():
    tensors = [*(tensor("model", f"[{n}]", 100) for n in range(184)), tensor("std", "", 1, "mps")]
    cut = [{"owner": "data", "direction": "to_worker", "count": 1200, "bytes": 5000}]
    lines = table(tensors=tensors, tensors_cut=cut)
    start = next(index for index, line in enumerate(lines) if line.startswith("Tensor "))
    assert lines[start + 1].startswith("std ")
    assert lines[start + 12 : start + 14] == [
        "…and 174 more of model (17.4 kB)",
        "…and 1,200 more sent (5.0 kB) that are no longer listed, of data",
    ]
