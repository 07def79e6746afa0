"""Jobs as they run, straggle, stop and move to the kernel."""

import re

import pytest

from tests.browser import cells
from tests.browser.lab import expect

pytestmark = pytest.mark.browser

SWEEP = """
    import os, time
    from concurrent.futures import ProcessPoolExecutor

    def simulate(name):
        time.sleep(1000 if name == "run-3" else 0.02)
        if name == "run-5":
            raise ValueError(name)
        while name == "run-19" and not os.path.exists(GATE):
            time.sleep(0.02)

    with ProcessPoolExecutor(3) as executor:
        executor.submit(abs, 1).result()
        futures = [executor.submit(simulate, f"run-{i}") for i in range(20)]
    print([i for i, future in enumerate(futures) if future.exception()])
"""


def test_sweep_shows_its_straggler_and_a_button_fails_that_item_alone(lab, tmp_path):
    lab.run(f"GATE = {str(tmp_path / 'gate')!r}")
    cell = lab.start(SWEEP)
    expect(lab.progress).to_contain_text("simulate17 / 20 · 1 failed")
    lab.progress.click()

    jobs = lab.sidebar.locator(".mpnb-job")
    expect(jobs.locator(".mpnb-section-title")).to_have_text(["simulate", "abs"])
    job = jobs.first
    expect(job.locator("summary").first).to_contain_text(re.compile("17 / 20.*cell 3.*1 failed"))
    expect(job.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "90")
    expect(jobs.last).not_to_have_attribute("open", "")
    expect(job.get_by_role("img")).to_have_count(3)
    expect(job.locator(".mpnb-worker[data-state=idle]")).to_have_count(1)
    expect(job.locator(".mpnb-span-failed[d^=M]")).to_have_count(1)

    straggler = job.locator(".mpnb-worker", has_text="simulate('run-3')")
    fail = straggler.get_by_role("button", name="Fail item")
    fail.focus()
    strip = straggler.get_by_role("img")
    assert strip.locator(".mpnb-span-running").bounding_box()["width"] > (
        strip.bounding_box()["width"] / 3
    )
    expect(fail).to_be_focused()
    lab.page.keyboard.press("Enter")
    expect(lab.sidebar).to_contain_text("Failed simulate('run-3').")
    expect(job).to_contain_text("2 failed")
    expect(job.locator("summary").first).to_be_focused()

    (tmp_path / "gate").touch()
    assert lab.finish(cell).endswith("[3, 5]")
    expect(job).to_contain_text("18 / 20")
    expect(job).not_to_have_attribute("open", "")
    expect(lab.progress).to_be_hidden()


def test_only_a_real_stall_is_a_finding_and_its_advice_works(lab, tmp_path):
    lab.click_sidebar_tab()
    lab.run("""
        %config Mpnb.stall_after = 1.5
        import multiprocessing as mp, os, time
        with mp.Pool(1) as pool:
            pool.map(time.sleep, [0.2] * 15, chunksize=15)
    """)
    expect(lab.sidebar.locator(".mpnb-job")).to_contain_text("15 / 15")
    expect(lab.sidebar.locator(".mpnb-finding")).to_have_count(0)

    cell = lab.start(f"""
        def wait_for(path):
            while not os.path.exists(path):
                time.sleep(1000 if mp.parent_process() else 0.02)

        with mp.Pool(1) as pool:
            pool.map(wait_for, [".", {str(tmp_path / "gate")!r}], chunksize=1)
    """)
    finding = lab.sidebar.locator(".mpnb-findings .mpnb-finding")
    expect(finding).to_contain_text(re.compile(r"wait_for\(.*single.process", re.I | re.S))
    lab.sidebar.get_by_role("switch").click()
    job = lab.sidebar.locator(".mpnb-job[data-job-state=running] > summary")
    expect(job.get_by_text("in the kernel")).to_be_visible()
    expect(job).to_contain_text("1 / 2")
    expect(lab.progress).to_contain_text("in the kernel")
    expect(finding).to_have_count(0)
    (tmp_path / "gate").touch()
    assert "RAISED" not in lab.finish(cell)

    # The switch would leave this one running.
    lab.run("%mpnb single off\nmp.Process(target=time.sleep, args=(1000,), daemon=True).start()")
    expect(finding.locator(".mpnb-finding-fix")).to_contain_text(re.compile("stop", re.I))
    expect(finding).not_to_contain_text(re.compile("single.process", re.I))


WAITS = [
    "event = mp.Event(); sleeper(); event.wait()",
    "queue = mp.JoinableQueue(); queue.put(1); sleeper(); queue.join()",
    "queue = mp.Manager().Queue(); sleeper(); queue.get()",
    "sleeper().join()",
    "pool = mp.Pool(1); pool.apply_async(time.sleep, (1000,)); pool.close(); pool.join()",
]


def test_stop_ends_every_kind_of_wait_and_endings_are_true(lab):
    lab.click_sidebar_tab()
    lab.run("""
        import multiprocessing as mp, time

        def sleeper():
            process = mp.Process(target=time.sleep, args=(1000,))
            process.start()
            return process
    """)
    for wait in WAITS:
        cell = lab.start(wait)
        expect(lab.sidebar.locator(".mpnb-tally[data-state=busy]")).to_be_visible()
        lab.sidebar.get_by_role("button", name="Stop workers").click()
        assert "stopped" in lab.finish(cell).lower(), wait
        expect(lab.count).to_have_text("No workers")

    lab.finish(
        lab.start("process = mp.Process(target=int, args='x'); process.start(); process.join()")
    )
    expect(lab.sidebar.locator(".mpnb-group > summary").first).to_contain_text("raised ValueError")
    expect(lab.count).to_have_text("No workers")

    lab.run("with mp.Pool(1) as pool: pool.map(abs, range(3))")
    job = lab.sidebar.locator(".mpnb-job").first
    expect(job).to_contain_text(re.compile("3 / 3.*done in"))
    job.locator("summary").first.click()
    expect(job.locator(".mpnb-worker-state")).to_have_text("finished")

    cell = lab.start(cells.STUCK_POOL)
    expect(job).to_contain_text("3 / 8")
    lab.command("notebook:interrupt-kernel")
    assert "KeyboardInterrupt" in lab.finish(cell)
    expect(job).to_contain_text(re.compile("3 / 8.*stopped after"))


def test_slow_loader_shows_its_waiting_share_and_slowest_samples(tab):
    tab.open_notebook()
    tab.load("fork")
    tab.click_sidebar_tab()
    tab.run("""
        import time
        from torch.utils.data import DataLoader

        class Slow:
            def __len__(self):
                return 12

            def __getitem__(self, index):
                time.sleep(0.6 if index == 7 else 0.02)
                return index

        train_loader = DataLoader(Slow(), batch_size=2, num_workers=1)
        for batch in train_loader:
            pass
    """)
    job = tab.sidebar.locator(".mpnb-job")
    expect(job).to_contain_text(re.compile(r"train_loader6 / 6 batches.*\d\d% of the loop"))
    job.locator("summary").first.click()
    expect(job.locator(".mpnb-slow-sample").first).to_have_text(re.compile(r"^sample 7\d"))
