import pytest

from tests.integrations.notebook import needs, notebook
from tests.settings_rows import Row, assert_follows, compare

pytestmark = needs()

ROWS = {
    "jax precision": Row("jax", "jax.config.update('jax_enable_x64', True)", "jax.numpy.ones(1)"),
    "jax choice": Row(
        "jax",
        "jax.config.update('jax_numpy_dtype_promotion', 'strict')",
        "jax.numpy.ones(1, 'int8') + jax.numpy.ones(1, 'float32')",
    ),
    "jax device": Row(
        "jax",
        "jax.config.update('jax_default_device', jax.devices()[0])",
        "jax.config.jax_default_device",
    ),
    "Numba": Row("numba", "numba.set_num_threads(1)", "numba.get_num_threads()"),
    "NumExpr": Row("numexpr", "numexpr.set_num_threads(3)", "numexpr.get_num_threads()"),
    "Arrow": Row("pyarrow", "pyarrow.set_cpu_count(37)", "pyarrow.cpu_count()"),
    "Arrow I/O": Row("pyarrow", "pyarrow.set_io_thread_count(3)", "pyarrow.io_thread_count()"),
    "OpenCV": Row("cv2", "cv2.setNumThreads(0)", "cv2.getNumThreads()"),
    "OpenCV code": Row("cv2", "cv2.setUseOptimized(False)", "cv2.useOptimized()"),
    "netCDF": Row("netCDF4", "netCDF4.set_chunk_cache(12345)", "netCDF4.get_chunk_cache()"),
    "XGBoost": Row("xgboost", "xgboost.set_config(verbosity=0)", "xgboost.get_config()"),
    "gmpy2": Row("gmpy2", "gmpy2.get_context().precision = 200", "gmpy2.mpfr(1) / 3"),
}


@pytest.fixture(scope="module")
def answers():
    with notebook(env={"NUMBA_NUM_THREADS": "4", "NUMEXPR_NUM_THREADS": "2"}) as kernel:
        return compare(kernel, ROWS)


@pytest.mark.parametrize("name", ROWS)
def test_a_setting_follows(answers, name):
    assert_follows(answers, name)
