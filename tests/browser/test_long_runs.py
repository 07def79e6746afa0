"""Background cells and checkpoints, as JupyterLab shows them."""

import re

import pytest

from tests.browser.lab import expect

pytestmark = pytest.mark.browser

GATES = """
    import os, time

    def wait_for(gate):
        while not os.path.exists(os.path.join({folder!r}, gate)):
            time.sleep(0.02)
"""


@pytest.fixture
def open_gate(lab, tmp_path):
    """Gives the notebook `wait_for(name)`, which returns once this is called with that name."""
    lab.run(GATES.format(folder=str(tmp_path)))
    return lambda name: (tmp_path / name).touch()


def output_of(lab, index):
    return lab.page.locator(".jp-CodeCell").nth(index).locator(".jp-OutputArea")


def test_background_cell_prints_and_plots_in_its_own_cell_while_others_run(lab, open_gate):
    cell = lab.start("""
        %%background
        import matplotlib.pyplot as plt
        print("first epoch")
        wait_for("plot")
        plt.figure(figsize=(3, 1)).gca().plot([1, 3, 2])
        plt.show()
        print("second epoch")
        wait_for("end")
        best = 21
    """)
    output = output_of(lab, cell)
    expect(output).to_contain_text("first epoch")
    assert lab.run("1 + 1") == "2"

    other = lab.start("print('waiting'); wait_for('other')")
    expect(output_of(lab, other)).to_contain_text("waiting")
    open_gate("plot")
    expect(output).to_contain_text("second epoch")
    expect(output.locator("img")).to_have_count(1)
    open_gate("other")
    assert lab.finish(other) == "waiting"

    open_gate("end")
    expect(output).to_contain_text("Finished in the background")
    expect(output).not_to_contain_text("Running in the background")
    assert lab.run("2 * best") == "42"
    assert lab.run("%mpnb wait") == ""


def test_wait_shows_the_output_that_a_reloaded_page_has_missed(lab, open_gate):
    cell = lab.start("""
        %%background
        print("before the reload")
        wait_for("reloaded")
        print("after the reload")
        wait_for("end")
        best = 21
    """)
    expect(output_of(lab, cell)).to_contain_text("before the reload")
    name = lab.page.evaluate("window.jupyterapp.shell.currentWidget.context.path")
    lab.save()
    lab.page.reload()
    lab.wait_for_app()
    lab.switch_to(name)
    lab.wait_for_kernel()

    open_gate("reloaded")
    waiting = lab.start("%mpnb wait\nprint(2 * best)")
    expect(output_of(lab, waiting)).to_contain_text("after the reload")
    open_gate("end")
    text = lab.finish(waiting)
    assert text.startswith("Finished in the background")
    assert text.endswith("before the reload\nafter the reload\n42")


def test_stop_ends_one_background_cell_and_a_job_counts_what_it_restored(lab, open_gate, tmp_path):
    lab.run("%config Mpnb.stall_after = 1")  # A pool's stalled worker would offer Fail item.
    stopped = lab.start("%%background\ntime.sleep(1000)")
    lab.finish(stopped)
    lab.run("%%background\nwait_for('end')\nbest = 21")
    expect(lab.progress).to_have_text(re.compile(r"cell 4running for \d+ s · 1 more job$"))
    expect(lab.progress.get_by_role("progressbar")).to_have_count(0)
    lab.progress.click()

    jobs = lab.sidebar.locator(".mpnb-job")
    first, second = (jobs.filter(has_text=f"background cell {n}") for n in (4, 5))
    heading = first.locator("summary").first
    expect(heading).to_have_text(re.compile(r"^background cell 4running for \d+ s$"))
    expect(first.locator(".mpnb-worker-state")).to_contain_text("stalled")
    expect(first.locator(".mpnb-job-facts > :visible")).to_have_count(1)
    expect(jobs.get_by_role("progressbar")).to_have_count(0)
    expect(jobs.get_by_role("button")).to_have_text(["Stop", "Stop"])
    lab.sidebar.get_by_role("button", name="Stacks").click()
    for line in "time.sleep(1000)", "wait_for('end')":
        expect(lab.sidebar.locator(".mpnb-stacks")).to_contain_text(line)

    first.get_by_role("button", name="Stop background cell 4").press("Enter")
    expect(lab.sidebar).to_contain_text("Stopped background cell 4.")
    expect(heading).to_contain_text("stopped after")
    expect(heading).to_be_focused()
    expect(output_of(lab, stopped)).to_contain_text("Stopped after")

    sweep = f"""
        %%checkpoint {tmp_path / "sweep.mpnb"}
        import multiprocessing as mp
        with mp.Pool(1) as pool:
            pool.map(abs, range(COUNT))
    """
    lab.run(sweep.replace("COUNT", "4"))
    lab.run(sweep.replace("COUNT", "6"))
    expect(jobs.locator(".mpnb-job-restored:visible")).to_have_text(["4 restored"])

    expect(second).to_contain_text("running for")
    open_gate("end")
    expect(lab.progress).to_be_hidden()
    assert lab.run("best") == "21"
