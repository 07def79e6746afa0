"""One file for each library, named after it, which is loaded just before the library is.

A file may have `SETTINGS` for the table in `mpnb.state.settings`, `REDUCERS` for the one in
`mpnb.serialize.reducers`, and a `patch()`. None imports its library.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from mpnb.base.patching import patcher
from mpnb.serialize import reducers
from mpnb.state import settings

LIBRARIES = (
    "sys", "abc", "codecs", "warnings", "logging", "ssl",
    "accelerate", "cloudpickle", "cv2", "dill", "fastai", "gmpy2", "gymnasium", "h5py", "jax",
    "IPython", "joblib", "lmdb", "matplotlib", "netCDF4", "numba", "numexpr", "numpy", "pandas",
    "PIL", "pyarrow", "pymupdf", "rasterio", "rdkit", "rich", "rtree", "scipy", "sklearn",
    "soundfile", "sqlalchemy", "stable_baselines3", "tables", "torch", "tqdm", "xgboost",
)  # fmt: skip


def _load(library: str, _module: ModuleType) -> None:
    file = "stdlib" if library == "sys" else library.lower()
    integration = importlib.import_module(f"{__name__}.{file}")
    settings.SETTINGS.update(getattr(integration, "SETTINGS", {}))
    reducers.extend(getattr(integration, "REDUCERS", {}))
    if patch := getattr(integration, "patch", None):
        patch()


def install() -> None:
    for library in LIBRARIES:
        load = functools.partial(_load, library)
        patcher.when_imported(library, f"support for {library}", load, before=True)
