import pytest

from tests.commands import Console


@pytest.fixture
def console():
    with Console() as opened:
        yield opened
