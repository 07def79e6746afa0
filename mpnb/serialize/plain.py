"""Most messages need none of a `Pickler`'s care, nor its cost. This finds out by trying."""

from __future__ import annotations

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

from mpnb.namespace import identity
from mpnb.serialize import arrays, instances, reducers
from mpnb.serialize.arrays import NotPlain
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.pickler import cloudpickles_reducer, registered_reducer
from mpnb.serialize.recursion import ShallowPickler

Refer = Callable[[type], Reduction | None]


class PlainPickler(ShallowPickler):
    """For numbers, text, small arrays, ordinary instances, and containers of them."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._kinds: set[int] = set()  # Found to be plain, in this message. By id.
        self._importable: dict[int, object] = {}  # Pickle checks that they still are.
        self._refer: Refer | None = None
        self._arrays: arrays.PlainArrays | None = None
        super().__init__(SimpleNamespace(write=self._pieces.append))

    def reducer_override(self, value: Any) -> Any:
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
            if not (reference := self._refer and self._refer(definition)):
                raise NotPlain
            self._importable[id(reference[0])] = reference[0]
            return reference
        if not identity.is_importable(definition):
            raise NotPlain
        if identity.is_native(definition) if is_class else kind is BuiltinFunctionType:
            self._importable[id(definition)] = definition
        return NOT_IMPLEMENTED

    def pack(self, value: object, refer: Refer | None = None) -> bytes | None:
        """`refer` finds a notebook's class in the receiver. None if the value is not plain."""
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
