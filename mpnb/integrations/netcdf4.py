"""Opens read-only netCDF datasets again in workers, and copies the chunk cache's settings.

A group, a variable or a dimension is looked up by name in its reopened dataset.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from pickle import PicklingError
from typing import Any

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction
from mpnb.serialize.locating import WRITABLE, path_named
from mpnb.state.settings import Table, accessors

# The options of a variable: the attribute that holds each, and the method that sets it.
_SETTERS = {
    "mask": "set_auto_mask",
    "scale": "set_auto_scale",
    "always_mask": "set_always_mask",
    "chartostring": "set_auto_chartostring",
    "_use_get_vars": "use_nc_get_vars",
}
_ABSENT = "mpnb_no_such_attribute"


def _is_read_only(dataset: Any) -> bool:
    """Find out whether a dataset is read-only, by renaming an attribute that it does not have.

    netCDF4 does not keep the mode. The rename cannot succeed, but permission is checked first.
    """
    try:
        dataset.renameAttribute(_ABSENT, f"{_ABSENT}_either")
    except (AttributeError, OSError, RuntimeError) as error:
        return "read only" in str(error)
    return False


def _variables(group: Any) -> Iterator[Any]:
    yield from group.variables.values()
    for inner in group.groups.values():
        yield from _variables(inner)


def _options(variable: object) -> dict[str, object]:
    return {name: bool(getattr(variable, name)) for name in _SETTERS}


def _configure(variable: object, options: dict[str, object]) -> None:
    for name, value in options.items():
        getattr(variable, _SETTERS[name])(value)


def _reduce_dataset(_pickler: BasePickler, dataset: Any) -> Reduction:
    library = sys.modules["netCDF4"]
    if type(dataset) is library.Group:
        return _member, (dataset.parent, "groups", dataset.name)
    if type(dataset) is not library.Dataset:
        raise PicklingError("only a plain netCDF4.Dataset can be opened again")
    if not dataset.isopen():
        raise PicklingError("it has been closed")
    if not _is_read_only(dataset):
        raise PicklingError(WRITABLE)
    named = {n: getattr(dataset, n) for n in ("keepweakref", "auto_complex") if hasattr(dataset, n)}
    options = {(v.group().path, v.name): _options(v) for v in _variables(dataset)}
    return _open, (path_named(dataset.filepath()), named, options)


def _open(path: str, named: dict[str, object], options: dict[tuple[str, str], Any]) -> object:
    dataset = importlib.import_module("netCDF4").Dataset(path, "r", **named)
    for variable in _variables(dataset):
        _configure(variable, options.get((variable.group().path, variable.name), {}))
    return dataset


def _member(group: object, kind: str, name: str) -> object:
    return getattr(group, kind)[name]


def _reduce_variable(_pickler: BasePickler, variable: Any) -> Reduction:
    # The options are sent again, since the worker may have had the dataset before they changed.
    return _find_variable, (variable.group(), variable._name, _options(variable))


def _find_variable(group: Any, name: str, options: dict[str, object]) -> object:
    _configure(group.variables[name], options)
    return group.variables[name]


def _reduce_dimension(_pickler: BasePickler, dimension: Any) -> Reduction:
    return _member, (dimension.group(), "dimensions", dimension._name)


REDUCERS = {
    "netCDF4._netCDF4.Dataset": _reduce_dataset,
    "netCDF4._netCDF4.Variable": _reduce_variable,
    "netCDF4._netCDF4.Dimension": _reduce_dimension,
}


SETTINGS: Table = {
    "netCDF chunk cache": accessors("netCDF4", "get_chunk_cache", "set_chunk_cache", spread=True),
}
