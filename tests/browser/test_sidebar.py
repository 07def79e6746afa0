"""Which kernel the sidebar shows, what it says when it has none, and when it asks."""

import json
import re

import pytest

from tests.browser import cells
from tests.browser.lab import NOTEBOOK, expect
from tests.kernel import wait_until

pytestmark = pytest.mark.browser


def test_each_empty_state_says_why(tab):
    tab.click_sidebar_tab()
    title = tab.sidebar.locator(".mpnb-empty h3:visible")
    expect(title).to_have_text("No notebook or console")

    tab.open_notebook()
    expect(title).to_have_text("mpnb is not loaded")
    expect(tab.count).to_be_hidden()
    assert not tab.requests_during(1.5)

    tab.run(cells.HIDE_MPNB)
    load = tab.sidebar.get_by_role("button", name="Load mpnb")
    load.click()
    expect(tab.sidebar).to_contain_text("Install mpnb")
    tab.run("sys.meta_path.remove(Hide)")
    load.press("Enter")
    expect(title).to_have_text("Nothing started yet")
    tab.page.keyboard.press("Tab")
    expect(tab.sidebar.get_by_role("switch")).to_be_focused()
    expect(tab.sidebar.get_by_role("button", name="Stop workers")).to_be_disabled()

    tab.run("%unload_ext mpnb")
    expect(title).to_have_text("mpnb is not loaded")

    tab.page.evaluate(f"void {NOTEBOOK}.sessionContext.restartKernel()")
    expect(title).to_have_text("The kernel is restarting")
    expect(title).to_have_text("mpnb is not loaded")

    tab.page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
    expect(title).to_have_text("No kernel")

    tab.open_notebook(kernel="other")
    expect(title).to_have_text("Not a Python kernel")


def test_follows_the_active_notebook_or_console(tab):
    tab.click_sidebar_tab()
    stuck = tab.open_notebook()
    # Loaded by the very cell that hangs, so the kernel is never idle in between.
    cell = tab.start("\n    %load_ext mpnb" + cells.STUCK_POOL)
    tab.wait_until_stuck(tab.sidebar)

    other = tab.open_notebook()
    tab.load()
    expect(tab.sidebar).to_contain_text(other)
    expect(tab.sidebar.locator(".mpnb-headline")).to_have_text("No workers")
    switch = tab.sidebar.get_by_role("switch")
    switch.click()
    expect(switch).to_be_checked()

    tab.switch_to(stuck)
    tab.wait_until_stuck(tab.sidebar)
    tab.command("console:create", kernelPreference={"name": "python3"})
    whose = tab.sidebar.locator(".mpnb-panel-kernel")
    expect(whose).to_have_text(re.compile(r"Console \d+ · Python"))
    tab.sidebar.get_by_role("button", name="Load mpnb").click()
    expect(tab.count).to_have_text("No workers")
    tab.command("mpnb:stop")
    expect(tab.sidebar).to_contain_text("Stopped 0 workers.")

    tab.switch_to(stuck)
    expect(whose).to_have_text(f"{stuck} · Python")
    tab.wait_until_stuck(tab.sidebar)
    expect(switch).not_to_be_checked()
    switch.click()
    assert cells.SQUARES in tab.finish(cell)


def test_survives_a_restart(lab):
    lab.click_sidebar_tab()
    lab.run(cells.IN_A_BOX)
    lab.run("import multiprocessing as mp; pool = mp.Pool(2)")
    expect(lab.count).to_have_text("2 workers")

    lab.page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")
    expect(lab.widget).to_contain_text(re.compile("Snapshot taken .* kernel has ended"))
    expect(lab.widget.get_by_role("switch")).to_be_hidden()
    expect(lab.count).to_be_hidden()
    lab.sidebar.get_by_role("button", name="Load mpnb").click()
    expect(lab.count).to_have_text("No workers")

    cell = lab.start(cells.STUCK_POOL)
    lab.wait_until_stuck(lab.sidebar)
    lab.sidebar.get_by_role("switch").click()
    assert cells.SQUARES in lab.finish(cell)


def test_survives_a_reload_in_mid_cell(lab):
    lab.click_sidebar_tab()
    lab.run("%mpnb")
    lab.start(cells.STUCK_POOL.replace("print(", "squares = ("))
    lab.wait_until_stuck(lab.sidebar)
    lab.save()
    workspace = lab.page.url.split("/workspaces/")[1].split("/")[0].split("?")[0]
    wait_until(lambda: '"current": "mpnb-workers"' in json.dumps(saved_layout(lab, workspace)))

    lab.page.reload()
    lab.wait_for_app()
    lab.wait_until_stuck(lab.sidebar)
    lab.wait_until_stuck(lab.widget)
    lab.widget.get_by_role("switch").click()
    assert lab.run("squares") == cells.SQUARES


def saved_layout(lab, workspace):
    return lab.server.api(f"lab/api/workspaces/{workspace}")


def test_open_sidebar_does_not_keep_an_idle_kernel_from_being_culled(lab):
    lab.click_sidebar_tab()

    def asked_without_activity():
        [before] = lab.server.api("api/kernels")
        asked = lab.requests_during(1.5)
        [after] = lab.server.api("api/kernels")
        return len(asked) > 1 and after["last_activity"] == before["last_activity"]

    wait_until(asked_without_activity)


def test_closed_views_ask_nothing(lab):
    lab.click_sidebar_tab()
    lab.run("%mpnb")
    expect(lab.widget).to_be_visible()
    wait_until(lambda: lab.requests_during(0.5))

    lab.click_sidebar_tab()
    lab.command("notebook:clear-all-cell-outputs")
    expect(lab.widget).to_have_count(0)
    assert (
        lab.run("import threading; print('mpnb dashboard' in str(threading.enumerate()))")
        == "False"
    )
    # The status bar takes one last count after a cell.
    wait_until(lambda: not lab.requests_during(2.5))

    lab.start("import time; time.sleep(1000)")
    asked = wait_until(lambda: lab.requests_during(2.5))
    assert all('"count"' in request for request in asked)
    lab.command("statusbar:toggle")
    try:
        expect(lab.count).to_be_hidden()
        assert not lab.requests_during(2.5)
    finally:
        lab.command("statusbar:toggle")  # A setting, which later tests would inherit.
