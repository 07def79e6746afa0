"""Pickle long NumPy arrays of Python objects, such as a frame's column of text.

NumPy pickles the items as a new list each time. Here an unchanged array gives the same tuple each
time, so that the tuple's pickled bytes are kept like those of any long container.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb.serialize import blocks
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction

if TYPE_CHECKING:
    from numpy import ndarray

_LONG = 10_000  # Items.


class Items(NamedTuple):
    """The items that an array held when it was last pickled."""

    items: tuple[object, ...]
    ids: bytes  # The items' addresses. The tuple keeps them alive, so no other object can have one.
    owner: weakref.ref[Any]

    @property
    def size(self) -> int:
        return 2 * len(self.ids)


_known: dict[object, Items] = blocks.object_items  # By address and layout.


def _order(array: ndarray) -> object:
    return "F" if array.flags.fnc else "C"


def known() -> list[Items]:
    return list(_known.values())


def find(array: ndarray, among: list[Items]) -> Items | None:
    """Return the entry of `among` whose items are the very objects that the array now holds."""
    if array.dtype != object or not any(len(each.items) == array.size for each in among):
        return None
    ids = array.tobytes(_order(array))
    return next((each for each in among if each.ids == ids), None)


def reduce(array: ndarray, owner: object) -> Reduction:
    """Reduce a long array to a tuple of its items, which is kept while `owner` lives.

    `owner` is the array that owns the memory.
    """
    if array.dtype != object or array.size < _LONG:
        return NOT_IMPLEMENTED
    key = array.__array_interface__["data"][0], array.shape, array.strides
    order = _order(array)
    found = find(array, [_known[key]] if key in _known else [])
    if found is None:
        copy = array.flatten(order)  # In one step, as another thread may be changing it.
        watch = weakref.ref(owner, lambda _, table=_known: table.pop(key, None))  # type: ignore[misc]
        found = _known[key] = Items(tuple(copy.tolist()), copy.tobytes(), watch)
    return _make_empty, (array.shape, order), (found.items, order), None, None, _fill


def _make_empty(shape: tuple[int, ...], order: object) -> object:
    """Make the array without its items, since an item may refer to it."""
    import numpy

    return numpy.empty(shape, object, order)


def _fill(array: ndarray, state: tuple[tuple[object, ...], object]) -> None:
    import numpy

    items, order = state
    array.reshape(-1, order=order)[:] = numpy.fromiter(items, object, len(items))
