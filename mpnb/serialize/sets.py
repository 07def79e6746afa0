"""Make the sets that a worker inherits iterate in the kernel's order, as under fork.

The order of a set of text follows from the process's hash seed, and a kernel's cannot be given to
its workers. So where the order would differ, the worker gets a subclass that remembers it.
"""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from mpnb.namespace import identity, ownership
from mpnb.serialize.calls import Call, Reduction

_NUMBERS = frozenset({int, bool, float})
_LEAVES = _NUMBERS | {str, bytes, type(None)}
_TRANSPARENT = CellType, MethodType, SimpleNamespace, functools.partial


class _InOrder:
    """A mixin that iterates a set in a given order.

    An instance passes for the built-in type, and is pickled as that.
    """

    __slots__ = ()
    _order: list[Any]
    _base: Any

    def __iter__(self) -> Iterator[object]:
        is_member = self._base.__contains__.__get__(self)
        kept = list(filter(is_member, self._order))
        if len(kept) < self._base.__len__(self):  # The worker has added some.
            kept += itertools.filterfalse(set(kept).__contains__, self._base.__iter__(self))
        return iter(kept)

    def __repr__(self) -> str:
        items = f"{{{', '.join(map(repr, self))}}}" if self._base.__len__(self) else ""
        return items if items and self._base is set else f"{self._base.__name__}({items})"

    def __reduce__(self) -> Reduction:
        return self._base, (list(self),)

    def __reduce_ex__(self, _protocol: object) -> Reduction:
        return self.__reduce__()

    def copy(self) -> Any:
        return in_order(self._base, list(self))

    __copy__ = copy

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._base


class _Set(_InOrder, set[Any]):
    __slots__ = ("_order",)
    _base = set

    def pop(self) -> Any:
        while self._order:
            if (first := self._order.pop(0)) in self:
                self.remove(first)
                return first
        return set.pop(self)


class _FrozenSet(_InOrder, frozenset[Any]):
    __slots__ = ("_order",)
    _base = frozenset


# Each type of set, with the built-in type that it passes for.
SETS: dict[type, object] = {set: set, frozenset: frozenset, _Set: set, _FrozenSet: frozenset}


def in_order(base: Any, members: list[object]) -> object:
    """Make a set or frozenset that iterates as `members` does. Use a subclass only if needed."""
    plain = base(members)
    if all(one is other for one, other in zip(plain, members, strict=False)):
        return plain
    ordered = (_Set if base is set else _FrozenSet)(plain)
    ordered._order = members
    return ordered


def _fill(ordered: _Set, members: list[object]) -> None:
    ordered.update(members)
    ordered._order = members


class _Filled(Call):
    """A stand-in for a set that is made before its members, because they may refer to it."""

    def __init__(self, members: list[object]) -> None:
        self._members = members

    def __reduce__(self) -> Reduction:
        return _empty, (), self._members, None, None, _fill


def _empty() -> _Set:
    empty = _Set()
    empty._order = []
    return empty


def _is_plain(value: object) -> bool:
    kind = type(value)
    return kind in _LEAVES or (kind in (tuple, frozenset) and all(map(_is_plain, value)))  # type: ignore[call-overload]


def stand_in(value: Any) -> Call:
    """Return a stand-in that arrives as this set, in its present order."""
    base, members = SETS[type(value)], list(value)
    if base is frozenset or _LEAVES.issuperset(map(type, members)) or all(map(_is_plain, members)):
        return Call(in_order, base, members)
    return _Filled(members)


def has_own_order(value: Any) -> bool:
    """Whether another process might put this set's members in another order."""
    return len(value) > 1 and not _NUMBERS.issuperset(map(type, value))


def _is_users_holder(kind: type) -> bool:
    """Whether an instance of this type, if it is the user's, makes its contents the user's too."""
    if kind in _TRANSPARENT or kind.__module__.startswith("mpnb."):
        return True
    if issubclass(kind, list | tuple | dict) and kind.__module__ in ("builtins", "collections"):
        return True
    is_process = any(base.__name__ == "BaseProcess" for base in kind.__mro__)  # Its arguments.
    return is_process or ownership.is_users_code(kind)


def _parts_of(definition: object) -> list[object]:
    """List what a function or class holds, if it is the user's and is sent by value."""
    if not ownership.is_users_code(definition) or identity.is_importable(definition):
        return []
    parts = list(vars(definition).values())
    if type(definition) is FunctionType:
        parts += definition.__closure__, definition.__defaults__, definition.__kwdefaults__
    return parts


def held_by_the_user(root: object) -> set[int]:
    """Return the ids of the sets that the user's own objects hold.

    Only these may become a subclass, as a library may insist on a real set.
    """
    found: set[int] = set()
    seen, level = {id(root)}, [root]
    is_holder: dict[int, bool] = {}
    while level:
        holders: list[object] = []
        for value in level:
            kind = type(value)
            if id(kind) not in is_holder:
                is_holder[id(kind)] = _is_users_holder(kind)
            if kind in SETS:
                found.add(id(value))
            elif identity.is_definition(value):
                holders.append(_parts_of(value))
            elif is_holder[id(kind)]:
                holders.append(value)
        # For speed, one call finds the parts of a whole level.
        below = {id(part): part for part in filter(gc.is_tracked, gc.get_referents(*holders))}
        level = [part for key, part in below.items() if key not in seen]
        seen.update(below)
    return found
