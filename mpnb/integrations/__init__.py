"""Support for particular libraries: one file for each, loaded in the kernel and in workers.

A file is named after its library, in lower case (`stdlib` is the one for `sys`). It is loaded just
before the library's own code runs, or at once if that has happened, so a library that is never
imported costs nothing. Since the file runs first, it must not import a third-party library at its
top. Nor should it import much of mpnb there, since the notebook may never start a worker: see
`mpnb.base.deferred`.

To add a library, add its file, and put its import name in `LIBRARIES`. The file may have:

    SETTINGS    state that only C code keeps, such as a number of threads. It is read in the kernel
                and applied in workers; see `mpnb.state.settings`
    REDUCERS    how to pickle objects that pickle refuses or gets wrong, such as open files, by the
                full name of their class; see `mpnb.serialize.reducers`. A class whose reducer is
                defined in this package counts as a handle, so mpnb does not look inside it
    patch()     changes to the library. They go through `patcher`, which waits until the module
                has been imported, and undoes them at unload

For an imaginary library `tiles`, whose `Reader` holds an open file, `tiles.py` would be:

    SETTINGS = {"tiles cache size": accessors("tiles", "get_cache_size", "set_cache_size")}

    def _reduce_reader(_pickler, reader):
        if reader.mode != "r":
            raise PicklingError(WRITABLE)  # The user is shown this reason.
        return type(reader), (path_named(reader.name),)  # The worker opens the file again.

    REDUCERS = {"tiles.io.Reader": _reduce_reader}

    def _show_only_in_kernel(stock, *args, **kwargs):  # `stock` is the library's own function.
        return None if host.in_worker else stock(*args, **kwargs)

    def patch():
        patcher.wrap("tiles.viewer", "show", _show_only_in_kernel)

A setting whose getter is misspelt is skipped in silence, as if this version of the library lacked
it. So give each setting a `Row` in tests/integrations/test_settings.py. (The rows for the standard
library, NumPy, torch and a few more are in tests/state/test_settings.py.)

The files, by what they mostly do:

    copy settings       stdlib, abc, codecs, logging, warnings, gmpy2, jax, matplotlib, numba,
                        numexpr, numpy, pandas, scipy, sklearn, torch, xgboost
    open files again    h5py, lmdb, netcdf4, pyarrow, pymupdf, rasterio, soundfile, tables
    copy objects        cv2, gymnasium, pil, rdkit, rtree, sqlalchemy, ssl, stable_baselines3
    mend other pickles  cloudpickle, dill, yaml
    show output         ipython, rich, tqdm
    run workers         accelerate, fastai, joblib
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from mpnb.base import deferred
from mpnb.base.patching import patcher
from mpnb.state import settings

LIBRARIES = (
    "sys", "abc", "codecs", "warnings", "logging", "ssl",
    "accelerate", "cloudpickle", "cv2", "dill", "fastai", "gmpy2", "gymnasium", "h5py", "jax",
    "IPython", "joblib", "lmdb", "matplotlib", "netCDF4", "numba", "numexpr", "numpy", "pandas",
    "PIL", "pyarrow", "pymupdf", "rasterio", "rdkit", "rich", "rtree", "scipy", "sklearn",
    "soundfile", "sqlalchemy", "stable_baselines3", "tables", "torch", "tqdm", "xgboost", "yaml",
)  # fmt: skip


def _add_reducers(table: dict[str, Any]) -> None:
    from mpnb.serialize import reducers

    reducers.extend(table)


def _load(library: str, _module: ModuleType) -> None:
    """Import a library's file, register its settings and reducers, and call its `patch`."""
    file = "stdlib" if library == "sys" else library.lower()
    integration = importlib.import_module(f"{__name__}.{file}")
    settings.SETTINGS.update(getattr(integration, "SETTINGS", {}))
    if table := getattr(integration, "REDUCERS", None):
        deferred.when_loaded(f"the copying of {library}'s objects", lambda: _add_reducers(table))
    if patch := getattr(integration, "patch", None):
        patch()


def install() -> None:
    """Arrange for each library's file to be loaded as that library is imported."""
    for library in LIBRARIES:
        load = functools.partial(_load, library)
        patcher.when_imported(library, f"support for {library}", load, before=True)
