"""The switch and the buttons, pressed while a cell is stuck."""

import re

import pytest

from tests.browser import cells
from tests.browser.lab import expect

pytestmark = pytest.mark.browser


def open_view(lab, name):
    if name == "sidebar":
        lab.click_sidebar_tab()
    else:
        lab.run(cells.IN_A_BOX)
    return getattr(lab, name)


@pytest.mark.parametrize("name", ["sidebar", "widget"])
def test_switch_finishes_a_stuck_pool_and_a_stuck_loader(lab, name):
    view = open_view(lab, name)
    switch = view.get_by_role("switch", name="Single process")

    cell = lab.start(cells.STUCK_POOL)
    lab.wait_until_stuck(view)
    expect(view.locator(".mpnb-worker-task")).to_have_text([re.compile(r"square\([3-7]\)")] * 2)
    expect(view.locator(".mpnb-job > summary")).to_contain_text("3 / 8")
    assert lab.kernel_status() == "busy"
    switch.click()
    assert cells.SQUARES in lab.finish(cell)
    expect(switch).to_be_checked()
    expect(view).to_contain_text("New work runs in the kernel", use_inner_text=True)

    switch.press("Space")
    expect(switch).not_to_be_checked()

    cell = lab.start(cells.STUCK_LOADER)
    lab.wait_until_stuck(view)
    expect(view.locator("[data-state=busy] .mpnb-worker-task")).to_contain_text(["4", "6"])
    switch.click()
    assert cells.BATCHES in lab.finish(cell)


def test_switch_says_what_it_left_running(lab):
    lab.click_sidebar_tab()
    lab.run("""
        import multiprocessing as mp, time
        mp.Process(target=time.sleep, args=(1000,), daemon=True).start()
    """)
    lab.sidebar.get_by_role("switch").click()
    expect(lab.sidebar.locator(".mpnb-controls")).to_contain_text("Process 1 was left running")
    expect(lab.count).to_have_text("1 worker · single process")


def test_stacks_and_stop(lab):
    lab.click_sidebar_tab()
    cell = lab.start(cells.STUCK_POOL)
    lab.wait_until_stuck(lab.sidebar)

    lab.sidebar.get_by_role("button", name="Stacks").click()
    stacks = lab.sidebar.locator(".mpnb-stacks")
    expect(stacks).to_contain_text("time.sleep(1000)")
    stacks.get_by_role("button", name="Close").click()
    expect(stacks).to_be_hidden()

    stop = lab.sidebar.get_by_role("button", name="Stop workers")
    stop.press("Enter")
    expect(lab.sidebar).to_contain_text("Stopped 2 workers.")
    assert "RAISED" in lab.finish(cell)
    expect(stop).to_be_disabled()
    expect(stop).to_be_focused()


def test_status_bar_and_palette_work_with_the_sidebar_closed(lab):
    cell = lab.start(cells.STUCK_POOL)
    expect(lab.count).to_have_text("2 workers")
    expect(lab.sidebar).to_be_hidden()

    lab.command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill("single process")
    lab.page.locator(".lm-CommandPalette-item[data-command='mpnb:single-process']").click()
    assert cells.SQUARES in lab.finish(cell)
    expect(lab.count).to_have_text("Single process")

    lab.click_sidebar_tab()
    expect(lab.sidebar).to_be_hidden()
    lab.count.click()
    expect(lab.sidebar.get_by_role("switch")).to_be_checked()


def test_stop_in_the_palette_works_when_the_kernel_gives_no_snapshot(lab):
    lab.run("""
        import mpnb.ui.commands
        mpnb.ui.commands._COMMANDS["status"] = lambda request: 1 / 0
    """)
    cell = lab.start(cells.STUCK_POOL)
    expect(lab.count).to_have_text("2 workers")
    expect(lab.progress).to_contain_text("square")
    lab.command("mpnb:stop")
    assert "stopped by the user" in lab.finish(cell)
    expect(lab.sidebar).to_contain_text("mpnb cannot read its workers")


def test_auto_show_puts_a_working_switch_under_the_stuck_cell(lab):
    lab.run("%config Mpnb.auto_show = True")
    cell = lab.start(cells.STUCK_POOL)
    lab.widget.scroll_into_view_if_needed()
    lab.wait_until_stuck(lab.widget)
    lab.widget.get_by_role("switch").click()
    assert cells.SQUARES in lab.finish(cell)


def test_widget_without_the_control_channel_updates_and_says_to_interrupt(lab):
    lab.run("""
        kernel = get_ipython().kernel
        kernel.control_handlers["kernel_info_request"] = kernel.kernel_info_request
        %mpnb
    """)
    cell = lab.start(cells.STUCK_POOL)
    lab.wait_until_stuck(lab.widget)

    switch = lab.widget.get_by_role("switch")
    switch.click()
    expect(lab.widget).to_contain_text("press Interrupt")
    lab.command("notebook:interrupt-kernel")
    assert "KeyboardInterrupt" in lab.finish(cell)
    expect(switch).to_be_checked()
    expect(lab.widget).not_to_contain_text("press Interrupt")
