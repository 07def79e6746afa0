import pytest

from tests.clusters.dask_cluster import DaskCluster
from tests.kernel import wait_until


@pytest.fixture(scope="module")
def dask():
    """A cluster of two machines with one thread each, for tests that leave it whole."""
    pytest.importorskip("distributed")
    with DaskCluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def _notebook(dask):
    with dask.notebook() as kernel:
        yield kernel


@pytest.fixture
def notebook(dask, _notebook):
    """One kernel for a whole file. Each test must leave nothing on the cluster."""
    yield _notebook
    _notebook.run("""
        %mpnb single off
        while blocks := sys.modules["mpnb.pools.in_kernel.placement"].blocks:  # After a failure.
            blocks.pop()[0].close(wait=False)
        until(lambda: not client.who_has(), 20)
    """)
    wait_until(dask.is_clean)


@pytest.fixture
def own_dask():
    """A cluster for a test that harms it."""
    pytest.importorskip("distributed")
    with DaskCluster() as cluster:
        yield cluster
