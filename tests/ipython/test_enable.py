"""`mpnb.enable` in a notebook, and loading late. tests/cli/test_run.py has it in scripts."""

import pytest

import mpnb
from tests.kernel import Kernel


@pytest.mark.parametrize(
    ("settings", "kind", "said"),
    [
        ({"task_timout": 3}, TypeError, "no setting 'task_timout'. Did you mean 'task_timeout'"),
        ({"zzz": 3}, TypeError, "It has: warm_start"),
        ({"stall_after": 5, "sample_retries": -1}, ValueError, "sample_retries"),
    ],
)
def test_a_bad_setting_changes_nothing(settings, kind, said):
    from mpnb.base.options import Options, options

    with pytest.raises(kind, match=said):
        mpnb.enable(**settings)
    assert options == Options()


def test_it_loads_once_and_names_the_pools_that_came_before():
    with Kernel(load=False, tidy=False) as kernel:
        kernel.run("""
            import multiprocessing as mp, multiprocessing.pool, mpnb
            from concurrent.futures import ProcessPoolExecutor
            early, held, threads = mp.Pool(1), [ProcessPoolExecutor(1)], mp.pool.ThreadPool(1)
            with mp.Pool(1) as ended, ProcessPoolExecutor(1) as shut:
                pass
        """)
        said = kernel.run("mpnb.enable(stall_after=5)").output
        assert said.count("was made before mpnb was loaded") == 2
        assert "`early` (Pool)" in said and "call `early.terminate()` and make it again" in said
        assert "A ProcessPoolExecutor" in said
        kernel.run("early.terminate(); held[0].shutdown()")
        kernel.run("pool, executor = mp.Pool(1), ProcessPoolExecutor(1)")
        assert not kernel.run("mpnb.enable(sample_retries=2)\n%reload_ext mpnb").output
        assert kernel.value("pool.apply(lambda: 3)") == 3
        read = "get_ipython().run_line_magic('config', 'Mpnb.{}')".format
        assert kernel.value(f"{read('stall_after')}, {read('sample_retries')}") == (5, 2)
