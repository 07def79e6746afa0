import pytest

from tests.integrations.notebook import findings, needs, notebook
from tests.kernel import linux_only

pytestmark = needs("Cython", "numba")


def test_a_cython_function_in_a_pool():
    cython = """
        %%cython
        def triangle(int n):
            cdef int i, total = 0
            for i in range(n + 1):
                total += i
            return total
    """
    with notebook(
        "import multiprocessing as mp", "early = mp.Pool(1)", "%load_ext cython"
    ) as kernel:
        kernel.run(cython)
        kernel.run("pool = mp.Pool(2)")
        assert kernel.value("pool.map(triangle, [3, 4])") == [6, 10]
        assert kernel.value("pool.map(lambda n: triangle(n) + 1, [3, 4])") == [7, 11]
        assert kernel.value("early.map(triangle, [3, 4])") == [6, 10]


def test_a_numba_function_in_a_pool():
    numba = """
        import multiprocessing as mp
        import numba

        POWER = 2

        @numba.njit
        def raised(n):
            return n**POWER

        @numba.njit
        def total(n):
            return raised(n) + raised(n + 1)
    """
    with notebook(numba, "pool = mp.Pool(2)") as kernel:
        assert kernel.value("pool.map(total, [1, 2])") == [5, 13]
        assert kernel.value("total(3)") == 25
        assert kernel.value("pool.map(lambda n: total(n) + 1, [1, 2])") == [6, 14]
        assert findings(kernel) == []


@linux_only
def test_numexprs_threads_do_not_keep_pandas_out_of_the_template(kernel):
    pytest.importorskip("numexpr")
    kernel.run("import multiprocessing, numexpr, numpy, pandas")
    kernel.wait_until_warm()
    kernel.run("""
        def total(n):
            return os.getppid(), int(numexpr.evaluate("2 * x", {"x": numpy.ones(n)}).sum())
        with mp.Pool(1) as pool:
            parent, result = pool.apply(total, [10**6])
        assert result == 2 * 10**6 and parent != KERNEL
        assert not sys.modules["mpnb.start.in_kernel.warm"].warm._unsafe
    """)
