from tests.integrations.notebook import needs, notebook, workers

pytestmark = needs("ray")

CELLS = [
    """
    import ray
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
    """,
    "OFFSET = 1\n@ray.remote\ndef plain(n): return n + OFFSET",
    """
    %%spawn_safe helpers
    def double(n):
        return n * 2

    @ray.remote
    class Counter:
        def doubled(self, n):
            return double(n)
    """,
]


def test_ray_works_as_without_mpnb(tmp_path):
    # Without this file Ray asks the clouds' metadata services where it is, even with reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    home = dict.fromkeys(["HOME", "USERPROFILE"], str(tmp_path))
    with notebook(*CELLS, env=home) as kernel:
        try:
            assert kernel.value("ray.get([plain.remote(n) for n in (1, 2)])") == [2, 3]
            kernel.run("counter = Counter.remote()")
            assert kernel.value("ray.get(counter.doubled.remote(4))") == 8
            assert workers(kernel) == []
        finally:
            kernel.run("ray.shutdown()")
