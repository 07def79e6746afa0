"""The line of progress, and the dashboard around breakpoints, long inputs and a reopened page."""

import platform
import re

import pytest

from tests.browser.lab import expect

pytestmark = pytest.mark.browser

WORK = """
import multiprocessing as mp, pathlib, time

def wait(name):
    while "free" not in name and not pathlib.Path(GATE).exists():
        time.sleep(0.05)

def stop(n):
    breakpoint()

GATE = f"gate-{time.time_ns()}"
pool = mp.Pool(2)
"""


def test_the_line_counts_up_and_is_saved(lab):
    lab.run(WORK)
    cell = lab.page.locator(".jp-CodeCell").nth(
        index := lab.start("pool.map(wait, ['free', 'free', 'held'], 1);")
    )
    line = cell.locator(".jp-OutputArea-output")
    expect(line).to_have_text(re.compile(r"^wait \[#+\.+\] 2 / 3"))
    lab.command("mpnb:stop")
    assert re.match(r"wait \[#+x*\.*\] 2 / 3.*stopped after", lab.finish(index))


@pytest.mark.parametrize("command", ["notebook:interrupt-kernel", "mpnb:stop"])
def test_the_next_cell_runs_after_leaving_two_breakpoints(lab, command):
    lab.run(WORK)
    lab.command("mpnb:show")
    index = lab.start("pool.map(stop, range(12), 1)")
    expect(lab.sidebar.locator(".mpnb-worker-state")).to_have_text(["at a breakpoint"] * 2)
    expect(lab.sidebar.locator(".mpnb-worker-hint").first).to_contain_text("%mpnb debug")
    prompts = lab.page.locator(".jp-Stdin-input")
    expect(prompts).to_have_count(1)
    lab.command(command)
    assert "RAISED" in lab.finish(index)
    assert prompts.count() <= 1
    assert lab.run("print(pool.apply(abs, [-5]))") == "5"


def test_the_end_of_a_long_input_stays_in_sight(lab):
    lab.run(WORK)
    lab.command("mpnb:show")
    lab.run("running = pool.map_async(wait, ['/data/' + 'scans/' * 12 + 'run-37'])")
    task = lab.sidebar.locator(".mpnb-worker[data-state=busy] .mpnb-worker-task")
    tail = task.locator(".mpnb-task-tail")
    expect(tail).to_contain_text("run-37')")
    inner, outer = tail.bounding_box(), task.bounding_box()
    assert inner["x"] + inner["width"] <= outer["x"] + outer["width"] + 1
    expect(lab.sidebar.locator(".mpnb-worker-state").first).to_have_text(re.compile(r"busy|idle"))
    expect(lab.sidebar.get_by_role("button", name="Fail item")).to_have_count(0)


def test_a_dashboard_above_the_work_is_saved_with_that_work(lab):
    index = lab.start("%mpnb")
    lab.finish(index)
    lab.run(WORK + "pool.map(abs, [1, 2, 3])")
    expect(lab.widget).to_contain_text("3 / 3")
    assert "3/3" in lab.finish(index)


def test_a_command_from_the_palette_moves_the_focus_to_the_sidebar(lab):
    lab.command("apputils:activate-command-palette")
    lab.page.keyboard.type("Show Worker Stacks")
    expect(lab.page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text("Stacks")
    lab.page.keyboard.press("Enter")
    expect(lab.page.locator("#mpnb-workers:focus-within")).to_have_count(1)


def test_fail_item_on_a_joblib_call_lets_the_other_items_finish(lab):
    lab.run(WORK + "import mpnb\nfrom joblib import Parallel, delayed")
    lab.run("%config Mpnb.stall_after = 0.5")
    lab.command("mpnb:show")
    names = ["free"] * 4 + ["first", "second"] + ["free"] * 20
    index = lab.start(f"Parallel(3, batch_size=1)(delayed(wait)(name) for name in {names})")
    finding = lab.sidebar.locator(".mpnb-finding", has_text="no progress").first
    job = lab.sidebar.locator(".mpnb-job").first
    expect(job).to_contain_text("24 / 26")
    expect(finding).to_contain_text(re.compile("first.*second|second.*first", re.DOTALL))
    expect(job).not_to_contain_text("left")
    lab.sidebar.get_by_role("button", name="Stacks").click()
    expect(lab.sidebar.locator(".mpnb-stacks")).to_contain_text(
        re.compile("sleep.*idle", re.DOTALL)
    )
    for name in "first", "second":
        row = lab.sidebar.locator(".mpnb-worker[data-state=stalled]", has_text=name)
        row.get_by_role("button", name="Fail item").click()
        if name == "first":
            expect(finding).not_to_contain_text("first")
    assert "was ended by the user" in lab.finish(index)
    assert lab.run("len(mpnb.partial_results())") == "24"


def test_an_executor_and_a_persistent_loader_work_after_stop(lab):
    lab.run(WORK + "from concurrent.futures import ProcessPoolExecutor")
    lab.run("""
        from torch.utils.data import DataLoader
        executor = ProcessPoolExecutor(1)
        loader = DataLoader(range(4), None, num_workers=1, persistent_workers=True)
    """)
    index = lab.start("next(iter(loader))\nexecutor.submit(wait, 'held').result()")
    expect(lab.progress).to_contain_text("wait")  # And not the epoch that was only peeked at.
    lab.command("mpnb:stop")
    assert "stopped by the user" in lab.finish(index)
    assert lab.run("executor.submit(abs, -1).result(), list(loader)") == "(1, [0, 1, 2, 3])"


def test_a_worker_on_a_cluster_is_shown_with_its_host(lab):
    lab.run(WORK + "import mpnb\nfrom distributed import Client")
    lab.run("client = Client(n_workers=1, processes=False, dashboard_address=None)")
    lab.command("mpnb:show")
    index = lab.start("%%cluster\nmp.Pool(1).map(wait, ['held'])")
    busy = lab.sidebar.locator(".mpnb-worker[data-state=busy]")
    expect(busy.locator(".mpnb-worker-name")).to_contain_text(f" on {platform.node()}")
    expect(busy).to_contain_text("wait('held')")
    lab.command("mpnb:stop")
    assert "stopped by the user" in lab.finish(index)


def test_a_task_moves_the_cells_bar_and_shows_only_its_own_plot(lab):
    lab.run(WORK + "import matplotlib.pyplot as plt\nfrom tqdm.notebook import tqdm")
    lab.run("one = mp.Pool(1)\none.apply(lambda: plt.plot([1, 2]) and None)")
    index = lab.start("""
        bar = tqdm(total=3, mininterval=0)
        def draw():
            plt.plot([2, 1])
            plt.gcf().show()
            bar.update(2)
            print(len(plt.gca().lines), "line")
        one.apply(draw)
    """)
    assert "1 line" in lab.finish(index)
    output = lab.page.locator(".jp-CodeCell").nth(index).locator(".jp-OutputArea").first
    expect(output.locator("img")).to_have_count(1)
    assert lab.run("bar.n") == "2"


def test_time_left_counts_running_items_and_goes_when_they_are_overdue(lab):
    lab.run(WORK + "def work(name):\n    time.sleep(3)\n    wait(name)\nalone = mp.Pool(1)")
    index = lab.start("alone.map(work, ['free', 'held'], 1);")
    line = lab.page.locator(".jp-CodeCell").nth(index).locator(".jp-OutputArea-output")
    expect(line).to_have_text(re.compile(r"1 / 2, 1 s left"))
    expect(line).to_have_text(re.compile(r"1 / 2\s*$"))
    lab.command("mpnb:stop")
    lab.finish(index)


def test_tune_names_a_bad_sample(lab):
    lab.run("""
        from torch.utils.data import DataLoader
        class Scans:
            def __len__(self): return 8
            def __getitem__(self, n): return 1 / (n - 3)
    """)
    said = lab.finish(lab.start("%mpnb tune DataLoader(Scans())"))
    assert "ZeroDivisionError" in said and "sample 3" in said and len(said.splitlines()) < 6
