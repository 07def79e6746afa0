"""Opens raster files again in workers, if they are open for reading."""

from __future__ import annotations

import importlib
import os
from pickle import PicklingError, UnpicklingError
from typing import Any

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.locating import NOT_ON_DISK, WRITABLE, path_named


def _layout(raster: Any) -> str:
    """Describe a raster, so that a worker can check that it has opened the same one."""
    return repr((raster.shape, raster.dtypes, raster.nodatavals, raster.transform, raster.crs))


def _reduce_raster(_pickler: BasePickler, raster: Any) -> Reduction:
    if raster.closed:
        return NOT_IMPLEMENTED
    if raster.mode != "r":
        raise PicklingError(WRITABLE)
    if "/vsimem/" in raster.name:
        raise PicklingError(NOT_ON_DISK)
    is_remote = "://" in raster.name or raster.name.startswith("/vsi")
    path = raster.name if is_remote else path_named(raster.name)
    return _reopen, (path, raster.name, raster.driver, dict(raster.options), _layout(raster))


def _reopen(path: str, name: str, driver: str, options: dict[str, object], layout: str) -> object:
    # If the notebook's name for the file leads to it here too, the raster keeps that name.
    is_there = os.path.isfile(name) and os.path.samefile(name, path)
    raster = importlib.import_module("rasterio").open(
        name if is_there else path, driver=driver, **options
    )
    if _layout(raster) != layout:
        raise UnpicklingError(f"{path} is not the raster that the notebook has open")
    return raster


REDUCERS = {f"rasterio.io.{name}": _reduce_raster for name in ("DatasetReader", "DatasetWriter")}
