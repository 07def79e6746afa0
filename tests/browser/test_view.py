"""What the view shows of real workers, crashes and tensors."""

import re

import pytest

from tests.browser import cells
from tests.browser.lab import expect

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=window.injected=1>"


def test_crash_is_readable_and_ends_once_it_is_fixed(lab):
    lab.click_sidebar_tab()
    cell = lab.start(cells.CRASH)
    assert "RAISED WorkerCrash" in lab.finish(cell)
    finding = lab.sidebar.locator(".mpnb-findings .mpnb-finding")
    parts = finding.locator(".mpnb-crash > :is(p, code)")
    expect(parts).to_contain_text(["SIGSEGV", "decode_frame('clip-7.mp4')", "line 4", "_sigsegv()"])
    expect(parts.last).to_be_in_viewport(ratio=1)
    expect(finding).to_contain_text(re.compile(r"Fix: \w"))
    expect(finding.locator(".mpnb-report")).to_be_hidden()
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    finding.get_by_role("button", name="Copy").click()
    expect(finding).to_contain_text("Copied")
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert "SIGSEGV" in copied and "faulthandler._sigsegv()" in copied
    finding.get_by_text("Stack", exact=True).click()
    expect(finding.locator(".mpnb-report")).to_be_visible()
    warning = lab.sidebar.get_by_text("would crash the kernel")
    expect(warning).to_be_visible()
    expect(lab.count).to_contain_text("1 crashed")
    expect(lab.sidebar.get_by_role("switch")).not_to_be_checked()

    fixed = cells.CRASH.replace("faulthandler._sigsegv()", "return name")
    assert "RAISED" not in lab.finish(lab.start(fixed, again=cell))
    expect(finding).to_have_count(0)
    expect(warning).to_be_hidden()
    expect(lab.count).to_have_text("No workers")
    past = lab.sidebar.locator(".mpnb-past-findings")
    past.get_by_text("Past findings").click()
    past.get_by_role("button", name="Dismiss this finding").press("Enter")
    expect(past).to_be_hidden()
    expect(lab.sidebar.locator(".mpnb-dashboard")).to_be_focused()

    # No one waits for this result, so no exception tells of the crash.
    cell = lab.start("pool = mp.Pool(1); pool.apply_async(faulthandler._sigsegv).wait()")
    lab.finish(cell)
    expect(lab.page.locator(".jp-Cell").nth(cell)).to_contain_text("SIGSEGV")
    warning.get_by_role("button", name="Dismiss").click()
    expect(warning).to_be_hidden()
    expect(finding).to_have_count(0)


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
    job = lab.sidebar.locator(".mpnb-job > summary")
    expect(job).to_contain_text(re.compile(r"\d+ / 10,000.*[\d.]+/s · \d+ min left"))
    expect(lab.progress).to_contain_text(re.compile(r"sleep\d+ / 10,000 · \d+ min left"))
    memory = worker.locator("[data-quantity=memory]")
    expect(memory).to_contain_text(re.compile(r"\d MB"))
    expect(memory.locator("polyline")).to_have_attribute("points", re.compile(r"(\S+ ){3}"))

    # A call through PyDLL keeps the GIL.
    cell = lab.start("import ctypes; ctypes.PyDLL(None).sleep(1000)")
    expect(lab.sidebar).to_contain_text(re.compile(r"No update for \d+ s.* native code"))
    lab.command("notebook:interrupt-kernel")
    lab.finish(cell)
    expect(lab.sidebar).not_to_contain_text("No update")


def test_64_workers_and_every_tensor(tab):
    tab.open_notebook()
    tab.load("fork")
    tab.click_sidebar_tab()
    tab.run(cells.CROWD)
    expect(tab.sidebar.locator(".mpnb-group .mpnb-worker")).to_have_count(64)
    owners = tab.sidebar.locator(".mpnb-owner > summary")
    expect(owners).to_contain_text(["scale1 tensor", "model184 tensors", "x2 tensors"])
    rows = tab.sidebar.locator(".mpnb-tensor")
    expect(rows).to_contain_text(["lazy:0", "float32[2]", "float64[3, 3]"])
    owners.nth(1).click()
    expect(rows).to_have_count(187)
    expect(rows.filter(has_text="…")).to_have_count(0)

    search = tab.sidebar.get_by_role("searchbox")
    for typed, count in [
        ("float64[3,3]", 1),
        ("torch.float64", 1),
        ("lazy:0 -> host", 1),
        ("DECODER norm3 bias", 6),
        ("decoder.layers.0.norm3.bias", 1),
        ("shared_memory to_worker", 186),
        ("", 3),
    ]:
        search.fill(typed)
        expect(rows).to_have_count(count)
    expect(search).to_be_focused()

    tab.run(cells.FLOOD)
    expect(owners.first).to_contain_text("lazy:0")
    table = owners.filter(has_text="table")
    expect(table).to_contain_text(re.compile(r"1,000 tensors.*200 more sent \(3.2 kB\)"))
    expect(owners.filter(has_text="model")).to_contain_text("184 more sent")
    table.click()
    expect(rows).to_have_count(1001)
    rows.last.scroll_into_view_if_needed()
    expect(rows.last).to_be_in_viewport()
    expect(tab.sidebar.get_by_role("switch")).to_be_in_viewport()
    body = tab.sidebar.locator(".mpnb-body")
    assert body.evaluate("body => body.scrollWidth <= body.clientWidth")

    search.fill("layer_777")
    expect(rows).to_have_count(1)
    expect(tab.sidebar.locator(".mpnb-tensors > summary")).to_contain_text("1 of 1,001")
    expect(tab.sidebar.locator(".mpnb-tensors")).to_contain_text("386 more are not listed")
