import pytest

from tests.browser import cells
from tests.browser.lab import expect

pytestmark = pytest.mark.browser


def test_sidebar_and_widget_work_in_notebook_7(tab):
    tab.server.add_notebook("seven.ipynb")
    tab.visit("notebooks/seven.ipynb")
    tab.wait_for_kernel()
    tab.load()
    tab.run("%mpnb")
    tab.page.get_by_role("menuitem", name="View").click()
    for label in ("Left Sidebar", "Show Workers"):
        tab.page.locator(".lm-Menu-itemLabel", has_text=label).click()

    cell = tab.start(cells.STUCK_POOL)
    tab.wait_until_stuck(tab.sidebar)
    tab.sidebar.get_by_role("switch").click()
    assert cells.SQUARES in tab.finish(cell)
    tab.widget.scroll_into_view_if_needed()
    expect(tab.widget.get_by_role("switch")).to_be_checked()
