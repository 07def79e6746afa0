"""Pickle simple messages quickly. Most need none of a `Pickler`'s care, and so none of its cost."""

from __future__ import annotations

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

from mpnb.namespace import identity
from mpnb.serialize import arrays, instances, reducers
from mpnb.serialize.arrays import NotPlain
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.pickler import cloudpickles_reducer, registered_reducer
from mpnb.serialize.recursion import RecursivePickler

Refer = Callable[[type], Reduction | None]


class PlainPickler(RecursivePickler):
    """Pickles numbers, text, small arrays, ordinary instances, and containers of them.

    It finds out by trying: at the first object that needs more, it gives up, and the caller turns
    to a `Pickler`. Unlike a `Pickler`, one instance serves many messages and collects nothing
    beside the bytes.
    """

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._kinds: set[int] = set()  # The ids of the types found to be plain in this message.
        # Definitions found to be importable, by id. Pickle itself checks that they still are.
        self._importable: dict[int, object] = {}
        self._refer: Refer | None = None
        self._arrays: arrays.PlainArrays | None = None
        super().__init__(SimpleNamespace(write=self._pieces.append))

    def reducer_override(self, value: object) -> Any:
        """Leave a plain object to pickle, or raise `NotPlain`. This is written for speed."""
        kind = type(value)
        if self._arrays and kind is self._arrays.ndarray:
            return self._arrays.reduce(value)
        if id(kind) in self._kinds or id(value) in self._importable:
            return NOT_IMPLEMENTED
        if kind is FunctionType or kind is BuiltinFunctionType or issubclass(kind, type):
            return self._reduce_definition(value, kind)
        own, shared, runs_code, _ = reducers.for_type(kind)
        if shared or runs_code or registered_reducer(kind):
            raise NotPlain
        if own is None and kind is not identity.CachedFunction and not cloudpickles_reducer(kind):
            self._kinds.add(id(kind))
        elif own is instances.reduce_hashable:
            if not instances.holds_only_atoms(value):
                raise NotPlain
        elif own is arrays.reduce_array and not self._arrays:
            self._arrays = arrays.PlainArrays()
            return self.reducer_override(value)
        else:
            raise NotPlain
        return NOT_IMPLEMENTED

    def _reduce_definition(self, definition: Any, kind: type) -> Reduction:
        is_class = issubclass(kind, type)
        if is_class and definition.__module__ == "__main__":
            reference = self._refer(definition) if self._refer else None
            if not reference:
                raise NotPlain
            finder = reference[0]  # The function that the receiver will call.
            self._importable[id(finder)] = finder
            return reference
        if not identity.is_importable(definition):
            raise NotPlain
        if identity.is_native(definition) if is_class else kind is BuiltinFunctionType:
            self._importable[id(definition)] = definition
        return NOT_IMPLEMENTED

    def pack(self, value: object, refer: Refer | None = None) -> bytes | None:
        """Return the value's pickle, or None if the value is not plain.

        `refer` gives the reduction that finds one of the notebook's classes in the receiver.
        """
        self._refer, self._arrays = refer, None
        try:
            self.dump(value)
            return b"".join(self._pieces)
        except Exception:  # If it is a real fault, the `Pickler` will explain it.
            return None
        finally:
            self._pieces.clear()
            self._kinds.clear()
            self.clear_memo()
