"""Copies R-trees with their entries. Their own pickling would deliver an empty index."""

from __future__ import annotations

import importlib
from pickle import PicklingError
from typing import Any

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction

_STORAGE_OPTIONS = {
    "storage",
    "filename",
    "overwrite",
    "index_id",
    "dat_extension",
    "idx_extension",
}
Entry = tuple[int, list[float], Any]  # Its id, its box, and its object as the index stores that.


def _reduce_index(pickler: BasePickler, tree: Any) -> Reduction:
    """Pickle an index as its options, attributes and entries.

    An index that is in a file becomes a copy in memory, since two writers would damage the file.
    """
    if not pickler.is_state or pickler.follows_pickle:
        return NOT_IMPLEMENTED
    index = importlib.import_module("rtree.index")
    if tree.properties.type != index.RT_RTree or getattr(tree, "customstorage", None):
        raise PicklingError("only a plain R-tree can be copied")
    has_entries = index.Index.__len__(tree)
    items = index.Index.intersection(tree, tree.bounds, objects=True) if has_entries else ()
    entries = [
        (item.id, item.bbox if tree.interleaved else item.bounds, item.object) for item in items
    ]
    options = tree.properties.as_dict()
    options = {k: v for k, v in options.items() if v is not None and k not in _STORAGE_OPTIONS}
    attributes = {k: v for k, v in vars(tree).items() if k not in ("handle", "properties")}
    return object.__new__, (type(tree),), (options, attributes, entries), None, None, _fill_index


def _fill_index(tree: Any, state: tuple[dict[str, object], dict[str, object], list[Entry]]) -> None:
    options, attributes, entries = state
    index = importlib.import_module("rtree.index")
    vars(tree).update(attributes, properties=index.Property(**options))
    tree.properties.storage = index.RT_Memory
    tree.handle = index.IndexHandle(tree.properties.handle)
    for entry in entries:
        index.Index.insert(tree, *entry)


REDUCERS = {"rtree.index.Index": _reduce_index}
