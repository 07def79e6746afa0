"""The difference between two readings of an accessor."""

from __future__ import annotations

import itertools
import operator
import weakref
from typing import Any, NamedTuple

from mpnb.state.modules.accessors import Accessor, Contents

Slot = tuple[int, Accessor, Any]

ABSENT: Any = object()
UNKNOWN: Any = object()  # In a baseline: what a fresh import has, and this process no longer does.


class Weak(weakref.ref[Any]):
    """In a baseline: data that must not be kept alive."""

    __slots__ = ()


class Change(NamedTuple):
    """One slot's. A list changes as a whole, with the key None."""

    owner: Any
    accessor: Accessor
    key: Any
    old: Any
    new: Any
    moved: bool = False  # It is to be taken out and put in again, for the sake of the order.

    @property
    def slot(self) -> Slot:
        """Tells it from changes to other variables, attributes or containers."""
        return id(self.owner), self.accessor, self.key if self.accessor.is_named else None

    @property
    def is_list(self) -> bool:
        return bool(self.accessor.base) and type(self.new) is list

    def leaves(self, value: Any) -> bool:
        """Whether that is what it leaves in its slot."""
        return _same_elements(value, self.new) if self.is_list else same(value, self.new)


def same(one: Any, other: Any) -> bool:
    """Without anyone's `__eq__`, which would take 1 for True, and 0.0 for -0.0."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other):
        return kind is Weak and other is not None and one() is other
    if kind is float:
        return one.hex() == other.hex()  # type: ignore[no-any-return]
    return (kind is str or kind is int or kind is bytes) and one == other


def _same_elements(old: Any, new: Any) -> bool:
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(same, old, new)))


def are_equal(old: Any, new: Any) -> bool:
    """Whether two readings of an accessor have the same keys and values, in the same order."""
    if not _same_elements(old, new):
        return False
    return type(new) is list or _same_elements(old.values(), new.values())


def new_values(change: Change) -> list[Any]:
    """The objects that a change has put in its owner."""
    if change.is_list:
        before = set(map(id, change.old))
        return [value for value in change.new if id(value) not in before]
    return [change.key] if change.new is ABSENT else [change.key, change.new]


def _identified(key: object) -> object:
    if type(key) is str:
        return key
    return (type(key), key) if type(key) is int or type(key) is bytes else (id(key),)


def between(
    owner: Any, accessor: Accessor, old: Contents, new: Contents, *, with_machinery: bool = False
) -> list[Change]:
    if isinstance(old, list) or isinstance(new, list):
        return [] if _same_elements(old, new) else [Change(owner, accessor, None, old, new)]
    # Usually no key has gone or moved.
    is_in_step = len(old) <= len(new) and all(map(operator.is_, old, new))
    found = (_in_step if is_in_step else _by_key)(owner, accessor, old, new)
    return (
        [c for c in found if c.key not in accessor.machinery]
        if accessor.machinery and not with_machinery
        else found
    )


def _by_key(
    owner: Any, accessor: Accessor, old: dict[Any, Any], new: dict[Any, Any]
) -> list[Change]:
    before = {_identified(key): (n, key, value) for n, (key, value) in enumerate(old.items())}
    changes, last = [], -1
    for key, value in new.items():
        position, _, was = before.pop(_identified(key), (len(old), key, ABSENT))
        moved = accessor.is_ordered and position < last
        last = max(last, len(old) if moved else position)
        if moved or not same(was, value):
            changes.append(Change(owner, accessor, key, was, value, moved))
    return [Change(owner, accessor, key, was, ABSENT) for _, key, was in before.values()] + changes


def _in_step(
    owner: Any, accessor: Accessor, old: dict[Any, Any], new: dict[Any, Any]
) -> list[Change]:
    """Only the slots that hold another object cost a step of Python."""
    before = [*old.values(), *itertools.repeat(ABSENT, len(new) - len(old))]
    slots = zip(new, before, new.values(), strict=True)
    others = itertools.compress(slots, map(operator.is_not, before, new.values()))
    return [
        Change(owner, accessor, key, was, now) for key, was, now in others if not same(was, now)
    ]


def by_object(changes: list[Change]) -> list[list[Change]]:
    groups: dict[tuple[int, Accessor], list[Change]] = {}
    for change in changes:
        groups.setdefault((id(change.owner), change.accessor), []).append(change)
    return list(groups.values())


def reversed_(changes: list[Change]) -> list[Change]:
    """The changes that undo these."""
    return [c._replace(old=c.new, new=c.old, moved=False) for c in reversed(changes)]


def put_back(owner: Any, accessor: Accessor, saved: Contents) -> bool:
    """Make an object hold what it held before. Returns whether anything differed."""
    found = between(owner, accessor, accessor.read(owner), saved, with_machinery=True)
    for change in found:
        if change.moved or change.new is ABSENT:
            accessor.drop(owner, change.key)
        if change.new is not ABSENT:
            accessor.put(owner, change.key, change.new)
    return bool(found)


def applied(contents: Contents, changes: list[Change]) -> Contents:
    if isinstance(contents, list):
        return changes[-1].new if changes else contents
    result = contents.copy()
    for change in changes:
        if change.new is ABSENT or change.moved:
            result.pop(change.key, None)
        if change.new is not ABSENT:
            result[change.key] = change.new
    return result
