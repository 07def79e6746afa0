import pytest

from tests.kernel import METHODS, PRELUDE, Kernel


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="run tests/stress and tests/state/modules at full length",
    )
    parser.addoption("--seed", type=int, default=0, help="for tests/stress and tests/state/modules")


@pytest.fixture
def kernel():
    """A kernel under spawn, with mpnb loaded, that has run `PRELUDE`."""
    with Kernel() as started, started.leaving_no_descriptor():
        started.run(PRELUDE)
        yield started


@pytest.fixture(params=METHODS)
def any_kernel(request):
    """The same, under each start method in turn."""
    with Kernel(request.param) as started, started.leaving_no_descriptor():
        started.run(PRELUDE)
        yield started


@pytest.fixture(scope="module")
def _module_kernel():
    with Kernel() as started, started.leaving_no_descriptor():
        started.run(PRELUDE)
        yield started


@pytest.fixture
def shared(_module_kernel):
    """One kernel for a whole file, for tests that leave nothing behind."""
    yield _module_kernel
    _module_kernel.run("%mpnb stop\n%mpnb single off")
