"""Long and rough use. `python run.py stress` runs it in full, and `test` runs a short form."""

import pytest


@pytest.fixture
def rounds(request):
    """Scales a count for the full form down to the form that is running."""
    return lambda full: full if request.config.getoption("full") else full // 20


@pytest.fixture
def seed(request):
    return request.config.getoption("seed")
