import pytest

from tests.kernel import METHODS, Kernel


@pytest.fixture
def kernel():
    """A kernel under spawn, with mpnb loaded."""
    with Kernel() as started:
        yield started


@pytest.fixture(params=METHODS)
def any_kernel(request):
    """The same, under each start method in turn."""
    with Kernel(request.param) as started:
        yield started
