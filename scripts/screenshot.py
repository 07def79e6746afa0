"""Make docs/images/dashboard-light.png and dashboard-dark.png from a real sweep with a straggler.

Needs the `browser` and `test` extras, and Chromium. From the repository's root:

    python -m scripts.screenshot
"""

import re
import tempfile
from pathlib import Path

from tests.browser.lab import Lab, expect
from tests.browser.server import Server, chromium

IMAGES = Path(__file__).parents[1] / "docs" / "images"

CELLS = [
    "%load_ext mpnb\n%mpnb method spawn",
    """
    import random
    import time
    from concurrent.futures import ProcessPoolExecutor

    def simulate(run):
        if run == "run-23":
            raise ValueError("the step size is too large")
        if run == "run-37":
            time.sleep(3600)  # never converges
        end = time.time() + random.uniform(0.3, 1.4)
        while time.time() < end:
            estimate = sum(random.random() for _ in range(10_000))
        return estimate

    executor = ProcessPoolExecutor(4)
    """,
    'warm_up = list(executor.map(simulate, ["a", "b", "c", "d"]))',
]
SWEEP = """
    futures = [executor.submit(simulate, f"run-{i}") for i in range(200)]
    results = [future.exception() or future.result() for future in futures]
"""


def set_theme(lab, theme):
    lab.page.emulate_media(color_scheme=theme)
    name = f"JupyterLab {theme.title()}"
    expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", name)
    lab.wait_for_app()


def main():
    with tempfile.TemporaryDirectory() as home, Server(home) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 730}, device_scale_factor=1.5)
        lab = Lab(server, page)
        lab.visit()
        lab.open_notebook("sweep.ipynb")
        lab.click_sidebar_tab()
        for cell in CELLS:
            lab.run(cell)
        lab.start(SWEEP)
        straggler = lab.sidebar.locator(".mpnb-worker", has_text="run-37")
        expect(straggler).to_contain_text(re.compile(r"busy [1-9]\d s"))
        for theme in ("light", "dark"):
            set_theme(lab, theme)
            page.mouse.move(700, 690)
            page.screenshot(path=IMAGES / f"dashboard-{theme}.png")
        lab.command("mpnb:stop")
        server.end_kernels()


if __name__ == "__main__":
    main()
