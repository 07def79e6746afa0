"""Numeric libraries whose settings take a line or two each."""

from __future__ import annotations

import os
import sys
from typing import Any

from mpnb.state.settings import Entries, Setting, accessors, attribute, keywords, threads
from mpnb.system import machine

_entered: list[Any] = []  # A context manager that is collected puts the old value back.


def _put_print_option(numpy: Any, name: str, value: Any) -> None:
    numpy.set_printoptions(**numpy.get_printoptions() | {name: value})  # Or it drops `formatter`.


def _apply_fft_workers(fft: Any, count: int) -> None:
    if count != fft.get_workers():
        _entered.append(fft.set_workers(count))
        _entered[-1].__enter__()


def _unless(count: int, *defaults: int | None) -> int | None:
    return None if count in defaults else count


def _numba_threads(numba: Any) -> int | None:
    # Asking would start its threads, after which it is not safe to fork.
    if not getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False):
        return None
    return _unless(numba.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def _read_gmpy2(gmpy2: Any) -> dict[str, Any]:
    context = gmpy2.get_context()
    parts = {name: getattr(context, name) for name in dir(context) if not name.startswith("_")}
    return {name: part for name, part in parts.items() if isinstance(part, int)}


def _read_hdf5(h5py: Any) -> dict[str, Any]:
    names = "track_order", "complex_names", "bool_names"
    return {name: getattr(h5py.get_config(), name) for name in names}


SETTINGS: dict[str, Setting | Entries] = {
    "NumPy error handling": keywords("numpy", "geterr", "seterr"),
    "NumPy error callback": accessors("numpy", "geterrcall", "seterrcall"),
    "NumPy buffer size": accessors("numpy", "getbufsize", "setbufsize"),
    "NumPy printing": Entries("numpy", lambda m: m.get_printoptions(), _put_print_option),
    "NumPy masked text": accessors(
        "numpy.ma", "masked_print_option.display", "masked_print_option.set_display"
    ),
    "NumPy masked display": accessors(
        "numpy.ma", "masked_print_option.enabled", "masked_print_option.enable"
    ),
    "NumPy polynomial style": attribute("numpy.polynomial", "_polybase.ABCPolyBase._use_unicode"),
    "SciPy error handling": keywords("scipy.special", "geterr", "seterr"),
    "SciPy FFT workers": Setting("scipy.fft", lambda m: m.get_workers(), _apply_fft_workers),
    "scikit-learn configuration": keywords("sklearn", "get_config", "set_config"),
    "XGBoost configuration": keywords("xgboost", "get_config", "set_config"),
    "gmpy2 context": Entries("gmpy2", _read_gmpy2, lambda m, *p: setattr(m.get_context(), *p)),
    "Numba threads": threads("numba", _numba_threads),
    "NumExpr threads": threads("numexpr", lambda m: _unless(m.get_num_threads(), m.nthreads)),
    "Arrow threads": threads(
        "pyarrow",
        lambda m: _unless(m.cpu_count(), machine.cores(), os.cpu_count()),
        "cpu_count",
        "set_cpu_count",
    ),
    "Arrow I/O threads": accessors("pyarrow", "io_thread_count", "set_io_thread_count"),
    "OpenCV threads": accessors("cv2", "getNumThreads", "setNumThreads"),
    "OpenCV optimizations": accessors("cv2", "useOptimized", "setUseOptimized"),
    "h5py configuration": Entries("h5py", _read_hdf5, lambda m, *p: setattr(m.get_config(), *p)),
    "netCDF chunk cache": accessors("netCDF4", "get_chunk_cache", "set_chunk_cache", spread=True),
}
