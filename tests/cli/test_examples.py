"""Each example runs once, in a real kernel, and must show what its text says it shows."""

import itertools
import json
import os
import re
import subprocess
import sys

import pytest

from mpnb import cli
from mpnb.cli import demo
from mpnb.cli.demo import examples
from tests.commands import notebook_text
from tests.kernel import (
    TIMEOUT,
    Kernel,
    needs_torch,
    posix_only,
)

pytestmark = pytest.mark.timeout(600)


def code_of(name, edit=None):
    cells = json.loads(examples()[name].read_bytes())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    if not edit:
        return code
    assert any(edit[0] in cell for cell in code)
    return [cell.replace(*edit) for cell in code]


def run_all(kernel, cells):
    """All that they printed."""
    return "".join([kernel.run(cell).output for cell in cells])


def status(kernel):
    return kernel.value("__import__('mpnb').status()")


def bare_kernel():
    # What is expected below is what a machine with no GPU shows.
    return Kernel(method=None, load=False, env={"CUDA_VISIBLE_DEVICES": "-1"})


@pytest.fixture
def kernel():
    with bare_kernel() as started:
        yield started


def test_first_fix_in_the_terminal(tmp_path):
    command = [sys.executable, "-m", "mpnb", "demo", "first_fix"]
    # The kernel keeps workers' stderr out of cells when it sees that pytest is running.
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert done.returncode == 0, done.stdout + done.stderr
    before, after = done.stdout.split("  | %load_ext mpnb\n")
    assert "BrokenProcessPool: " in before and "41,538" not in before
    assert "\n41,538 primes\n" in after and re.search(r"STEP +int", after)
    assert sys.platform != "linux" or re.search(r"AttributeError: .*'count_primes'", done.stdout)
    assert not list(tmp_path.iterdir())


def train_digits(method):
    with bare_kernel() as kernel:
        cells = [
            kernel.run(cell) for cell in code_of("digits", ("method spawn", f"method {method}"))
        ]
        assert status(kernel)["start_method"] == method
        assert "image/png" in cells[-1].displays[0]
        bars, seconds = kernel.value("[float(bar.get_height()) for bar in axes.patches], seconds")
        assert bars == pytest.approx(seconds) and len(bars) == 10
        return kernel.value("losses, accuracy")


@needs_torch
def test_digits_learns_exactly_as_under_fork():
    losses, accuracy = train_digits("spawn")
    assert accuracy >= 0.95
    assert sys.platform == "win32" or (losses, accuracy) == train_digits("fork")


@needs_torch
def test_device_tensors_shows_each_route(kernel):
    run_all(kernel, code_of("device_tensors")[:3])  # Its set-up must bear a second run.
    output = run_all(kernel, code_of("device_tensors"))
    device = kernel.value("device") + ":0"
    assert f"weights [2.0, -3.0, 0.5], on {device}" in output
    first, last = kernel.value("losses[[0, -1]].tolist()")
    assert first > 1 and 0 < last < 1e-3
    for row in [
        "inputs .* to worker +cpu -> cpu +copy",
        "losses .* to worker +cpu -> cpu +shared_memory",
        f"targets .* to worker +{device} -> host -> {device} +host_copy",
        f"result.weight .* from worker +{device} -> host -> {device} +host_copy",
    ]:
        assert re.search(f"^{row}", output, flags=re.MULTILINE), output


@needs_torch
def test_crash_is_traced_to_the_corrupt_record(kernel):
    output = run_all(kernel, code_of("crash"))
    corrupt = kernel.value("int(corrupt)")
    assert re.search(f"died while loading sample {corrupt}: (segmentation|access|bus)", output)
    assert re.search(r"in decode\s+return np.lib.stride_tricks", output)
    assert f"record {corrupt} claims rows of {2**50 + 8:,} bytes" in output
    assert f"Sample {corrupt} was left out" in output
    assert re.findall(r"(\d+) scans", output) == ["999"]


def counted(output):
    """For each page: its words, and whether the kernel counted them."""
    rows = re.findall(r"page \d: +(\d+) words, counted by (\w+)", output)
    return [(int(words), process == "MainProcess") for words, process in rows]


def test_stuck_cell_is_rescued_by_the_switch(kernel):
    *before, stuck, after = code_of("stuck_cell", ("Timer(20,", "Timer(3600,"))
    run_all(kernel, before)
    cell = kernel.start(stuck)
    kernel.wait_for_output(cell, "page 4")
    kernel.wait_for_output(cell, "has made no progress")
    assert "page 5" not in cell.output
    click = {"mpnb": {"command": "single_process", "on": True}}
    kernel.client.control_channel.send(kernel.client.session.msg("kernel_info_request", click))
    assert not kernel.finish(cell).error
    assert counted(cell.output) == [(5 * page, page > 4) for page in range(1, 9)]
    kernel.run(after)
    kernel.run("timer.join()")
    assert not status(kernel)["single_process"]


def test_stuck_cell_leaves_no_timer_when_interrupted(kernel):
    *before, stuck, _ = code_of("stuck_cell", ("Timer(20,", "Timer(3600,"))
    run_all(kernel, before)
    cell = kernel.start(stuck)
    kernel.wait_for_output(cell, "page 4")
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.finish(cell).error
    kernel.run("timer.join()")
    assert not status(kernel)["single_process"]


def test_stuck_cell_ends_unattended(kernel):
    rows = counted(run_all(kernel, code_of("stuck_cell", ("Timer(20,", "Timer(1,"))))
    assert [words for words, _ in rows] == [5 * page for page in range(1, 9)]
    assert all(in_kernel for _, in_kernel in rows[4:])


@needs_torch
def test_model_service_loads_once_in_each_worker(kernel):
    output = run_all(kernel, code_of("model_service"))
    workers = {str(worker["pid"]): worker["tasks_done"] for worker in status(kernel)["workers"]}
    assert len(workers) == 2 and sum(workers.values()) == 400
    assert sorted(re.findall(r"(\d+) has loaded the model", output)) == sorted(workers)
    assert {pid: int(n) for pid, n in re.findall(r"(\d+) answered (\d+)", output)} == workers
    assert kernel.value("list(answers) == model(images[:400]).argmax(1).tolist()")
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) >= 94


@needs_torch
@posix_only  # Collectives are unconfirmed on Windows: see docs/platforms.md.
def test_ddp_ranks_share_the_data_and_agree(kernel):
    output = run_all(kernel, code_of("ddp"))
    losses = dict(re.findall(r"\[rank (\d)\] 699 of 1397 .* last loss (\S+)", output))
    assert sorted(losses) == ["0", "1"] and losses["0"] != losses["1"]
    assert "2 ranks, identical weights: True" in output
    assert kernel.value("accuracy") >= 0.94


def test_sweep_keeps_its_results_and_plots_in_a_worker(kernel):
    *before, sweep, plot = [kernel.run(c) for c in code_of("sweep", ("sleep(0.2)", "sleep(0)"))]
    assert "overshoot(31)" in sweep.output and "39 results kept; failed: [31]" in sweep.output
    assert "under half is 0.23" in plot.output and "image/png" in plot.displays[0]
    assert not any(cell.output for cell in before)


def test_long_run_resumes(kernel):
    cells = code_of("long_run", ("sleep(0.1)  # Stands for a slow", "sleep(0.03)  #"))
    *_, stop, _, _, last = [kernel.run(cell) for cell in cells]
    assert "The sweep was cut short." in stop.output
    assert 0 < int(re.search(r"restored (\d+) item", last.output)[1]) <= 24
    assert "40 runs are done." in last.output and "image/png" in last.displays[-1]


VARYING = {
    r"[\d.]+ (s|k?B)\b": "AMOUNT",
    r"(?m)^((Running|Finished) in the background|Stopped after|settle \[).*": "",
    r"(?m)^.*Figure.*": "FIGURE",
    r"(cell \d+|\S+work\.py), line \d+": "PLACE",
    r"(Worker-|Process-|worker |pid |answered )[\d:]+": r"\1N",
    r" +": " ",
}


def comparable(text):
    """Workers print in any order."""
    for pattern, stand_in in VARYING.items():
        text = re.sub(pattern, stand_in, text)
    return sorted(filter(None, map(str.strip, text.splitlines())))


def stdout_of(kernel, cells):
    pieces = []

    def hear(kind, content):
        if content.get("name") == "stdout":
            pieces.append(content["text"])
        elif kind == "display_data":
            pieces.append(content["data"]["text/plain"] + "\n")

    for cell in cells:
        reply = kernel.wait(kernel.send(cell, hear), TIMEOUT)
        assert reply["status"] == "ok", reply
    return "".join(pieces)


@pytest.mark.parametrize("name", examples())
def test_twice_in_a_kernel_and_as_a_script(name, kernel, console, request):
    if not request.config.getoption("--full"):
        pytest.skip("needs --full")
    if name == "ddp" and sys.platform == "win32":
        pytest.skip("collectives are unconfirmed on Windows")
    cells = [re.sub(r"\A%mpnb( status)?\Z", r"%%capture\n\g<0>", cell) for cell in code_of(name)]
    if any("import torch" in cell for cell in cells):
        pytest.importorskip("torch")
    first, second = stdout_of(kernel, cells), stdout_of(kernel, cells)
    if name != "first_fix":  # Which shows the failure that comes before mpnb is loaded.
        again = re.sub(r"(?s)\AThe mpnb extension is already loaded.*?mpnb\n", "", second)
        assert comparable(again) == comparable(first)
    console.variables["CUDA_VISIBLE_DEVICES"] = "-1"
    assert cli.main(["export", str(console.write("work.ipynb", notebook_text(*cells)))]) == 0
    assert comparable(console.python("work.py").stdout) == comparable(first)


def test_each_example_is_tested_and_leads_to_the_next():
    paths = list(examples().values())
    for name in examples():
        assert any(test.startswith(f"test_{name}_") for test in globals())
    for path, following in itertools.pairwise(paths):
        assert f"]({following.name})" in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("source", "said"), [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(1)", "kernel died")]
)
def test_a_demo_that_fails_says_so_and_stops(source, said, tmp_path, monkeypatch, capsys):
    cells = [{"cell_type": "code", "source": code} for code in (source, "'not reached'")]
    path = tmp_path / "bad.ipynb"
    path.write_text(json.dumps({"nbformat": 4, "cells": cells}))
    monkeypatch.setattr(demo, "examples", lambda: {"bad": path})
    assert cli.main(["demo", "bad"]) == 1
    out, err = capsys.readouterr()
    assert said in err and "not reached" not in out


def test_a_demo_asks_only_for_the_packages_that_it_uses(monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert cli.main(["demo", "ddp"]) == 2
    assert capsys.readouterr().err.endswith("pip install torch scikit-learn\n")
