"""The line of progress, and the dashboard around breakpoints, long inputs and a reopened page."""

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
