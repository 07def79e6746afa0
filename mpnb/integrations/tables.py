"""Opens read-only PyTables files again in workers, and finds their nodes there by path."""

from __future__ import annotations

import importlib
import os
import sys
from pickle import PicklingError
from typing import Any

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction
from mpnb.serialize.locating import NOT_ON_DISK, WRITABLE, path_named, path_of

# An array is its own iterator, so the position of a loop over it is among its attributes.
_ITERATION = "_init", "_start", "_stop", "_step", "_nrowsread", "_startb", "_stopb", "_row", "nrow"
_LEAF_STATE = *_ITERATION, "listarr", "nrowsinbuf", "_flavor"


def _reduce_file(_pickler: BasePickler, file: Any) -> Reduction:
    if not file.isopen:
        raise PicklingError("it has been closed")
    if file.mode != "r":
        raise PicklingError(WRITABLE)
    driver = file.params["DRIVER"]
    # H5FD_SEC2 is HDF5's ordinary driver. H5FD_CORE works on a copy in memory, so its file need
    # not be among the open ones, and only an absolute name says where it is.
    if driver in (None, "H5FD_SEC2") and sys.platform != "win32":
        path = path_of(file.fileno(), file.filename)
    elif driver == "H5FD_CORE" and not os.path.isabs(file.filename):
        raise PicklingError(NOT_ON_DISK)
    else:
        path = file.filename if driver == "H5FD_CORE" else path_named(file.filename)
    return _open, (path, file.root_uep, file.params)  # `root_uep` is the group taken as the root.


def _open(path: str, root: str, parameters: dict[str, object]) -> object:
    return importlib.import_module("tables").open_file(path, "r", root_uep=root, **parameters)


def _reduce_node(_pickler: BasePickler, node: Any) -> Reduction:
    """Pickle a node as its file and its path. A leaf (an array or a table) keeps its position."""
    own = vars(node)
    if not own.get("_v_isopen"):
        raise PicklingError("it has been closed")
    if node._v_file.mode != "r":
        raise PicklingError(WRITABLE)
    is_leaf = isinstance(node, sys.modules["tables"].Leaf)
    state = {name: own[name] for name in _LEAF_STATE if is_leaf and name in own}
    return _find_node, (node._v_file, node._v_pathname, state)


def _find_node(file: Any, path: str, state: dict[str, object]) -> object:
    node = file.get_node(path)
    vars(node).update(state)
    return node


def _reduce_columns(_pickler: BasePickler, columns: Any) -> Reduction:
    """Pickle a `Cols`, which has `_f_col`, or a `Column`, as its table and its path there."""
    if hasattr(type(columns), "_f_col"):
        return _find_columns, (columns._v_table, columns._v_desc._v_pathname)
    return _find_columns, (columns.table, columns.pathname)


def _find_columns(table: Any, path: str) -> object:
    return table.cols._f_col(path) if path.strip("/") else table.cols


def _reduce_attributes(_pickler: BasePickler, attributes: Any) -> Reduction:
    return getattr, (attributes._v_node, "_v_attrs")


def _reduce_row(_pickler: BasePickler, _row: object) -> Reduction:
    raise PicklingError("a table's row iterator cannot be copied; make it in the worker")


REDUCERS = {
    "tables.file.File": _reduce_file,
    "tables.node.Node": _reduce_node,
    "tables.table.Cols": _reduce_columns,
    "tables.table.Column": _reduce_columns,
    "tables.attributeset.AttributeSet": _reduce_attributes,
    "tables.tableextension.Row": _reduce_row,
}
