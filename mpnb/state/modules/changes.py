"""Finds what has changed in one object, slot by slot, and applies or undoes such changes.

It compares two readings of an accessor in one process. `batches` is quicker, but says only whether
anything has changed, and `outlines` compares between processes.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from typing import Any, NamedTuple

from mpnb.state.modules.accessors import Accessor, Contents

# The owner's id, the accessor, and the name of a variable or an attribute. All of a container's
# slots share the name None, since they are sent together.
Slot = tuple[int, Accessor, Any]

ABSENT: object = object()  # The value of a slot that is not there.
# In a baseline: what a fresh import has, and this process no longer does.
UNKNOWN: object = object()


class Weak(weakref.ref[Any]):
    """A weak reference that a baseline holds in place of data that it must not keep alive."""

    __slots__ = ()


class Change(NamedTuple):
    """A change to one slot. A list changes as a whole, with the key None."""

    owner: Any
    accessor: Accessor
    key: Any
    old: Any
    new: Any
    moved: bool = False  # It is to be taken out and put in again, for the sake of the order.

    @property
    def slot(self) -> Slot:
        """The variable, attribute or container that this changes."""
        return id(self.owner), self.accessor, self.key if self.accessor.is_named else None

    @property
    def part(self) -> tuple[int, Accessor]:
        """The owner's id and the accessor, by which changes to one object are grouped."""
        return id(self.owner), self.accessor

    @property
    def is_list(self) -> bool:
        return bool(self.accessor.base) and type(self.new) is list

    def leaves(self, value: object) -> bool:
        """Whether this change leaves that value in its slot."""
        return _same_elements(value, self.new) if self.is_list else same(value, self.new)


def same(one: Any, other: Any) -> bool:
    """Whether two values are one object, or equal floats, integers, strings or bytes.

    A general `==` would run users' code, and take 1 for True and 0.0 for -0.0. If `one` is a
    `Weak`, it stands for its object.
    """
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
    """Return the objects that a change has put in its owner, and the key that it changed."""
    if change.is_list:
        before = set(map(id, change.old))
        return [value for value in change.new if id(value) not in before]
    return [change.key] if change.new is ABSENT else [change.key, change.new]


def _identity_of(key: object) -> object:
    """Return what to look a key up by, so that no user's `__hash__` or `__eq__` runs."""
    if type(key) is str:
        return key
    return (type(key), key) if type(key) is int or type(key) is bytes else (id(key),)


def between(
    owner: object, accessor: Accessor, old: Contents, new: Contents, *, with_machinery: bool = False
) -> list[Change]:
    """Return the changes that turn one reading of an accessor into another.

    The keys that Python keeps there for itself count only `with_machinery`.
    """
    if isinstance(old, list) or isinstance(new, list):
        return [] if _same_elements(old, new) else [Change(owner, accessor, None, old, new)]
    # Usually no key has gone or moved.
    is_in_step = len(old) <= len(new) and all(map(operator.is_, old, new))
    compare = _compare_in_step if is_in_step else _compare_by_key
    found = compare(owner, accessor, old, new)
    if accessor.machinery and not with_machinery:
        return [change for change in found if change.key not in accessor.machinery]
    return found


def _compare_by_key(
    owner: object, accessor: Accessor, old: dict[object, object], new: dict[object, object]
) -> list[Change]:
    """Compare two dicts in which keys may have gone or moved."""
    before = {_identity_of(key): (n, key, value) for n, (key, value) in enumerate(old.items())}
    changes, last = [], -1
    for key, value in new.items():
        position, _, was = before.pop(_identity_of(key), (len(old), key, ABSENT))
        # A key can only be added at the end. So every key after a new or a moved one moves too.
        moved = accessor.is_ordered and position < last
        last = max(last, len(old) if moved else position)
        if moved or not same(was, value):
            changes.append(Change(owner, accessor, key, was, value, moved))
    removals = [Change(owner, accessor, key, was, ABSENT) for _, key, was in before.values()]
    return removals + changes


def _compare_in_step(
    owner: object, accessor: Accessor, old: dict[object, object], new: dict[object, object]
) -> list[Change]:
    """Compare two dicts, where `new` begins with all the keys of `old`, in the same order.

    This is written for speed: only the slots that hold another object cost a step of Python.
    """
    before = [*old.values(), *itertools.repeat(ABSENT, len(new) - len(old))]
    slots = zip(new, before, new.values(), strict=True)
    others = itertools.compress(slots, map(operator.is_not, before, new.values()))
    return [
        Change(owner, accessor, key, was, now) for key, was, now in others if not same(was, now)
    ]


def by_object(changes: list[Change]) -> list[list[Change]]:
    """Group changes by their owner and accessor."""
    groups: dict[tuple[int, Accessor], list[Change]] = {}
    for change in changes:
        groups.setdefault(change.part, []).append(change)
    return list(groups.values())


def reversed_(changes: list[Change]) -> list[Change]:
    """Return the changes that undo these."""
    return [c._replace(old=c.new, new=c.old, moved=False) for c in reversed(changes)]


def put_back(owner: object, accessor: Accessor, saved: Contents) -> bool:
    """Make an object hold what it held before. Returns whether anything differed."""
    found = between(owner, accessor, accessor.read(owner), saved, with_machinery=True)
    for change in found:
        if change.moved or change.new is ABSENT:
            accessor.drop(owner, change.key)
        if change.new is not ABSENT:
            accessor.put(owner, change.key, change.new)
    return bool(found)


def applied(contents: Contents, changes: list[Change]) -> Contents:
    """Return a reading as it would be after these changes. No object is written to."""
    if isinstance(contents, list):
        return changes[-1].new if changes else contents
    result = contents.copy()
    for change in changes:
        if change.new is ABSENT or change.moved:
            result.pop(change.key, None)
        if change.new is not ABSENT:
            result[change.key] = change.new
    return result
