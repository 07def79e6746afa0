import pytest

from tests.browser.lab import Lab
from tests.browser.server import Server, chromium


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("jupyter")) as started:
        yield started


@pytest.fixture(scope="session")
def page():
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 1300, "height": 900})


@pytest.fixture(scope="session")
def shared_lab(server, page):
    """One tab for all tests, since starting JupyterLab takes longer than most of them."""
    return Lab(server, page)


@pytest.fixture
def tab(shared_lab):
    """JupyterLab, with no notebook and the sidebar closed."""
    if "/lab/" not in shared_lab.page.url:
        shared_lab.visit()
    yield shared_lab
    errors = shared_lab.errors.copy()
    shared_lab.reset()
    assert not errors


@pytest.fixture
def lab(tab):
    """The same, with a notebook that has loaded mpnb."""
    tab.open_notebook()
    tab.load()
    return tab
