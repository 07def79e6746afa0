"""Make docs/images/dashboard-light.png and dashboard-dark.png from a real, stuck notebook.

Needs the `browser` and `test` extras, torch and Chromium. From the repository's root:

    python -m scripts.screenshot
"""

import re
import tempfile
from pathlib import Path

from tests.browser.lab import Lab, expect
from tests.browser.server import Server, chromium

IMAGES = Path(__file__).parents[1] / "docs" / "images"

CELLS = [
    "%load_ext mpnb\n%mpnb method spawn\n%config Mpnb.stall_after = 10",
    """
    import multiprocessing as mp
    import time
    import torch

    weights = torch.randn(256, 256)

    def embed(frame):
        if frame == 40 and mp.parent_process():
            time.sleep(3600)  # a hang that only shows in a worker
        x = torch.randn(256, 256)
        for _ in range(100):
            x = torch.tanh(x @ weights)
        return x.mean(0)
    """,
]
STUCK = """
    with mp.Pool(3) as pool:
        embeddings = pool.map(embed, range(5000), chunksize=1)
"""


def main():
    with tempfile.TemporaryDirectory() as home, Server(home) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 730}, device_scale_factor=1.5)
        lab = Lab(server, page)
        lab.visit()
        lab.open_notebook("embeddings.ipynb")
        lab.click_sidebar_tab()
        for cell in CELLS:
            lab.run(cell)
        lab.start(STUCK)
        stalled = lab.sidebar.locator(".mpnb-worker[data-state=stalled]")
        expect(stalled).to_contain_text(re.compile(r"stalled [2-9]\d s"))  # The plots are full.
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            name = f"JupyterLab {theme.title()}"
            expect(page.locator("body")).to_have_attribute("data-jp-theme-name", name)
            lab.wait_for_app()
            page.mouse.move(700, 690)
            page.screenshot(path=IMAGES / f"dashboard-{theme}.png")
        server.end_kernels()


if __name__ == "__main__":
    main()
