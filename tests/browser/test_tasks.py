"""What a task plots, counts and asks, as JupyterLab shows it."""

import re

import pytest

from tests.browser.lab import expect

pytestmark = pytest.mark.browser


def test_a_plot_two_bars_and_a_workers_debugger(lab):
    lab.run("""
        import multiprocessing as mp
        import matplotlib.pyplot as plt
        from IPython.display import clear_output
        from tqdm.notebook import tqdm

        may_step = mp.Semaphore(0), mp.Semaphore(0)

        def count(n):
            print("to be cleared")
            clear_output(wait=True)
            if n:
                plt.figure(figsize=(3, 1.5)).gca().plot([1, 3, 2])
                plt.show()
            for _ in tqdm(range(2), desc=f"bar {n}", mininterval=0):
                may_step[n].acquire()

        def stop(x):
            secret = x * 617
            breakpoint()
            return secret

        pool = mp.Pool(2)
    """)
    cells = lab.page.locator(".jp-CodeCell")
    cell = cells.nth(index := lab.start("counting = pool.map_async(count, [0, 1], 1)"))
    lab.finish(index)
    for step in range(3):
        for n in 0, 1:
            bar = cell.locator(".jp-OutputArea-output", has_text=f"bar {n}:")
            expect(bar).to_have_text(re.compile(rf"^bar {n}: [^\n]* {step}/2 [^\n]*$"))
        lab.run("for each in may_step: each.release()")
    plot = cell.locator(".jp-OutputArea img")
    expect(plot).to_have_count(1)
    assert plot.evaluate("image => image.naturalWidth") > 100
    expect(cell.locator(".jp-OutputArea")).not_to_contain_text("to be cleared")

    cell = cells.nth(index := lab.start("print(pool.map(stop, [2]))"))
    box = cell.locator(".jp-OutputArea-child:not(.jp-OutputArea-stdin-hiding) .jp-Stdin-input")
    box.fill("p secret + 1")
    expect(cell.locator(".jp-OutputArea")).to_contain_text(
        re.compile(r"cell \d, line \d+, in stop")
    )
    box.press("Enter")
    expect(cell.locator(".jp-OutputArea")).to_contain_text("1235")
    box.fill("c")
    box.press("Enter")
    assert lab.finish(index).endswith("[1234]")

    cells.nth(index := lab.start("pool.map(stop, [2, 3])")).locator(".jp-Stdin-input").wait_for()
    lab.command("notebook:interrupt-kernel")
    assert "RAISED KeyboardInterrupt" in lab.finish(index)
    assert lab.run("pool.map(abs, [-1])") == "[1]"
