"""Opens read-only HDF5 files and their nodes again in workers, and copies h5py's configuration."""

from __future__ import annotations

import importlib
import os
import sys
from pickle import PicklingError
from types import ModuleType
from typing import Any

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.locating import NOT_ON_DISK, WRITABLE, path_of, require_same_machine
from mpnb.state.settings import Entries, Table


def _reduce_hdf5(_pickler: BasePickler, node: Any) -> Reduction:
    """Pickle a file, or a node of one, as the file's path and options and the node's name."""
    if type(node).__module__.partition(".")[0] != "h5py":
        return NOT_IMPLEMENTED
    require_same_machine()
    file = node.file
    if file.mode != "r":
        raise PicklingError(WRITABLE)
    if file.driver == "sec2" and sys.platform != "win32":
        path = path_of(file.id.get_vfd_handle(), file.filename)
    elif not os.path.isfile(path := os.path.abspath(file.filename)):
        raise PicklingError(NOT_ON_DISK)
    name = None if type(node).__name__ == "File" else node.name
    cache = file.id.get_access_plist().get_cache()[1:]
    options = dict(zip(("rdcc_nslots", "rdcc_nbytes", "rdcc_w0"), cache, strict=True))
    return _reopen_hdf5, (path, options | {"swmr": file.swmr_mode}, name)


def _reopen_hdf5(path: str, options: dict[str, object], name: str | None) -> object:
    file = importlib.import_module("h5py").File(path, "r", **options)
    return file if name is None else file[name]


def _read_config(h5py: ModuleType) -> dict[str, object]:
    names = "track_order", "complex_names", "bool_names"
    return {name: getattr(h5py.get_config(), name) for name in names}


def _put_config(h5py: ModuleType, name: str, value: object) -> None:
    setattr(h5py.get_config(), name, value)


SETTINGS: Table = {"h5py configuration": Entries("h5py", _read_config, _put_config)}

REDUCERS = dict.fromkeys(["h5py._hl.base.HLObject", "h5py._hl.files.File"], _reduce_hdf5)
