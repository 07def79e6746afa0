from tests.integrations.notebook import needs, notebook, workers

pytestmark = needs("distributed")

CELLS = [
    "OFFSET = 1\ndef plain(n): return n + OFFSET",
    "%%spawn_safe helpers\nclass Box:\n    size = 2\ndef safe(n): return n * Box.size",
    """
    from distributed import Client, LocalCluster
    cluster = LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    client = Client(cluster)
    """,
]


def test_dask_works_as_without_mpnb():
    with notebook(*CELLS) as kernel:
        assert kernel.value("client.gather(client.map(plain, [1, 2]))") == [2, 3]
        assert kernel.value("client.gather(client.map(safe, [1, 2]))") == [2, 4]
        assert kernel.value("type(client.submit(Box).result()) is Box")
        assert workers(kernel) == []
        kernel.run("client.close()\ncluster.close()")
