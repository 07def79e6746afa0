"""What the view shows of real workers, crashes and tensors."""

import re

import pytest

from tests.browser import cells
from tests.browser.lab import expect

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=window.injected=1>"


def test_crash_is_reported_and_the_switch_warns(lab):
    lab.click_sidebar_tab()
    assert "RAISED WorkerCrash" in lab.finish(lab.start(cells.CRASH))
    report = lab.sidebar.locator(".mpnb-worker[data-state=crashed] .mpnb-report")
    expect(report).to_be_visible()
    expect(report).to_contain_text("SIGSEGV")
    expect(report).to_contain_text("faulthandler._sigsegv()")
    expect(lab.sidebar.locator(".mpnb-finding")).to_contain_text(re.compile(r"Fix: \w"))
    expect(lab.sidebar.locator(".mpnb-controls")).to_contain_text("would crash the kernel")
    expect(lab.count).to_contain_text("1 crashed")
    expect(lab.sidebar.get_by_role("switch")).not_to_be_checked()


def test_device_tensor_has_a_row(lab):
    lab.click_sidebar_tab()
    lab.run(cells.LAZY_DEVICE)
    lab.run(cells.DEVICE_TENSOR)
    row = lab.sidebar.locator(".mpnb-tensor", has_text=".scale")
    for text in ["float32[2, 3]", "24 B", "lazy:0 → host → lazy:0", "to worker · host copy"]:
        expect(row).to_contain_text(text)
    expect(lab.sidebar.locator(".mpnb-findings")).to_contain_text("device tensor in loader")


def test_markup_in_a_name_stays_text(lab):
    lab.click_sidebar_tab()
    lab.run(f"""
        import multiprocessing as mp, time
        mp.Process(target=time.sleep, args=(1000,), name={MARKUP!r}, daemon=True).start()
        %mpnb
    """)
    for view in (lab.sidebar, lab.widget):
        expect(view.locator(".mpnb-worker-name")).to_have_text(MARKUP)
        view.get_by_role("button", name="Stacks").click()
        expect(view.locator(".mpnb-stacks")).to_contain_text(MARKUP)

    assert lab.page.locator(".mpnb-dashboard img").count() == 0
    assert lab.page.evaluate("window.injected") is None


def test_working_worker_has_a_rate_and_plots_and_a_frozen_kernel_shows_its_age(lab):
    lab.click_sidebar_tab()
    lab.run("""
        import multiprocessing as mp, time
        pool = mp.Pool(1)
        job = pool.map_async(time.sleep, [0.05] * 10_000, chunksize=1)
    """)
    worker = lab.sidebar.locator(".mpnb-worker")
    expect(worker).to_contain_text(re.compile(r"\d+ done · [\d.]+/s"))
    memory = worker.locator("[data-quantity=memory]")
    expect(memory).to_contain_text(re.compile(r"\d MB"))
    expect(memory.locator("polyline")).to_have_attribute("points", re.compile(r"(\S+ ){3}"))

    # A call through PyDLL keeps the GIL.
    cell = lab.start("import ctypes; ctypes.PyDLL(None).sleep(1000)")
    expect(lab.sidebar).to_contain_text(re.compile(r"No update for \d+ s"))
    lab.command("notebook:interrupt-kernel")
    lab.finish(cell)
    expect(lab.sidebar).not_to_contain_text("No update")


def test_64_workers_and_1000_tensors(tab):
    tab.open_notebook()
    tab.load("fork")
    tab.click_sidebar_tab()
    tab.run(cells.CROWD)
    expect(tab.sidebar.locator(".mpnb-worker")).to_have_count(64)
    rows = tab.sidebar.locator(".mpnb-tensor")
    expect(rows).to_have_count(1000)

    rows.last.scroll_into_view_if_needed()
    expect(rows.last).to_be_in_viewport()
    expect(tab.sidebar.get_by_role("switch")).to_be_in_viewport()
    body = tab.sidebar.locator(".mpnb-body")
    assert body.evaluate("body => body.scrollWidth <= body.clientWidth")

    tab.sidebar.get_by_role("searchbox").fill("layer_777")
    expect(rows).to_have_count(1)
    expect(tab.sidebar.locator(".mpnb-tensors summary")).to_contain_text("1 of 1,000")
