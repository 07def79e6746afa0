"""Use the Binder set-up as a reader would, and measure its memory. `.ci/binder` runs this.

It runs postBuild, opens JupyterLab in Chromium, and follows the demos from the first to the last.
"""

# The tests' helpers have no annotations.
# mypy: allow-untyped-calls

import argparse
import contextlib
import json
import secrets
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from tests.browser.lab import NOTEBOOK, Lab, expect
from tests.browser.server import OPTIONS, Server, chromium
from tests.kernel import running, wait_until

LIMIT = 2 * 10**9
# What each demo prints only if it worked. tests/cli/test_examples.py looks closer.
SHOWS = {
    "01_first_fix": ["BrokenProcessPool", "41,538 primes"],
    "02_digits": ["accuracy 9", "<Figure"],
    "03_device_tensors": ["weights [2.0, -3.0, 0.5]", "lazy:0 -> host -> lazy:0"],
    "04_crash": ["died while loading sample", "999 scans"],
    "05_stuck_cell": ["20 words, counted by SpawnPoolWorker", "40 words, counted by MainProcess"],
    "06_model_service": ["has loaded the model", "accuracy 9"],
    "07_ddp": ["2 ranks, identical weights: True", "accuracy 9"],
    "08_sweep": ["overshoot(31)", "39 results kept", "<Figure"],
    "09_long_run": ["The sweep was cut short", "40 runs are done", "<Figure"],
}


class BinderServer(Server):
    """Has only what postBuild gave it: no variable or folder of the developer's reaches it."""

    def __init__(self, prefix: Path, home: Path) -> None:
        self.home, self.token = home, secrets.token_hex(16)
        env = {
            "HOME": str(home),
            "PATH": f"{prefix}/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "CONDA_PREFIX": str(prefix),
            "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
            "JUPYTER_TOKEN": self.token,
        }
        subprocess.run(["binder/postBuild"], cwd=home, env=env, check=True)
        with open(home / "server.log", "wb") as log:
            command = [str(prefix / "bin/jupyter-lab"), *OPTIONS]
            self.process = psutil.Popen(command, cwd=home, env=env, stdout=log, stderr=log)
        try:
            self.url = f"http://127.0.0.1:{wait_until(self._port, timeout=90)}"
        except BaseException:
            self.close()
            raise


def memory(root: psutil.Process) -> int:
    """Proportional set sizes, so that a page which processes share counts once."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


@contextlib.contextmanager
def sampling(root: psutil.Process) -> Iterator[list[int]]:
    samples, done = [memory(root)], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            samples.append(memory(root))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def run_demo(lab: Lab, path: Path) -> str:
    """Run all cells of the open notebook, and return what they showed."""
    lab.wait_for_kernel()
    lab.page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")
    if "stuck" in path.stem:
        expect(lab.sidebar.locator(".mpnb-worker[data-state=stalled]")).to_have_count(2)
        lab.sidebar.get_by_role("switch").click()
    output = ""
    for index, cell in enumerate(json.loads(path.read_bytes())["cells"]):
        if cell["cell_type"] == "code":
            output += lab.finish(index) + "\n"
            assert "RAISED" not in output, output
    expect(lab.sidebar.get_by_role("switch")).not_to_be_checked()
    return output


def read_on(lab: Lab, following: Path) -> None:
    """Follow the link at the end, and close the demo that had it."""
    finished = lab.page.evaluate_handle(NOTEBOOK)
    processes = lab.server.process.children(recursive=True)
    lab.page.evaluate(f"{NOTEBOOK}.content.scrollToItem({NOTEBOOK}.content.widgets.length - 1)")
    lab.page.locator(f".jp-Notebook a[href*='{following.name}']").click()
    wait_for_notebook(lab, following)
    finished.evaluate("async panel => { await panel.context.save(); panel.close() }")
    wait_until(lambda: not any(map(running, processes)))


def wait_for_notebook(lab: Lab, path: Path) -> None:
    is_open = f"name => {NOTEBOOK}?.context?.path === name"
    lab.page.wait_for_function(is_open, arg=f"examples/{path.name}")


def check(server: BinderServer, page: Any, screenshots: Path | None) -> bool:
    demos = sorted(server.home.glob("examples/*.ipynb"))
    lab = Lab(server, page)
    page.set_default_timeout(300_000)
    lab.visit("lab")
    wait_for_notebook(lab, demos[0])
    expect(page.get_by_role("heading", name="The first fix")).to_be_visible()
    expect(lab.sidebar.get_by_text("mpnb is not loaded")).to_be_visible()
    print("JupyterLab opens on the first demo, with the Workers sidebar showing.")
    if screenshots:
        page.screenshot(path=screenshots / "start.png")
    print(f"{'demo':20}{'peak':>8}{'after':>11}")
    peaks = []
    for path, following in zip(demos, [*demos[1:], None], strict=True):
        with sampling(server.process) as samples:
            output = run_demo(lab, path)
        assert all(text in output for text in SHOWS[path.stem]), output
        peaks.append(max(samples))
        print(f"{path.stem:20}{peaks[-1] / 1e6:5.0f} MB{samples[-1] / 1e6:8.0f} MB", flush=True)
        if screenshots:
            page.screenshot(path=screenshots / f"{path.stem}.png")
        if following:
            read_on(lab, following)
    assert not lab.errors, lab.errors
    return max(peaks) < LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="the conda environment")
    parser.add_argument("home", type=Path, help="a copy of the repository, which may be changed")
    parser.add_argument("--screenshots", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with BinderServer(arguments.prefix, arguments.home) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1300, "height": 900})
        if not check(server, page, arguments.screenshots):
            raise SystemExit(f"A demo needs more than {LIMIT / 1e9:.0f} GB.")


if __name__ == "__main__":
    main()
