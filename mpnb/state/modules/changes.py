"""The difference between two readings of a facet."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Container
from typing import Any, NamedTuple

from mpnb.state.modules.facets import Contents, Facet
from mpnb.state.modules.marks import pointers

ABSENT: Any = object()
UNKNOWN: Any = object()  # In a baseline: what a fresh import has, and this process no longer does.


class Change(NamedTuple):
    """One slot's. A list changes as a whole, with the key None."""

    owner: Any
    facet: Facet
    key: Any
    old: Any
    new: Any
    moved: bool = False  # It is to be taken out and put in again, for the sake of the order.


def same(one: Any, other: Any) -> bool:
    """Without anyone's `__eq__`, which would take 1 for True, and 0.0 for -0.0."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other):
        return False
    if kind is float:
        return one.hex() == other.hex()  # type: ignore[no-any-return]
    return (kind is str or kind is int or kind is bytes) and one == other


def _identified(key: object) -> object:
    return key if type(key) is str else (type(key), key) if type(key) is int else (id(key),)


def between(
    owner: Any, facet: Facet, old: Contents, new: Contents, stale: Container[int] = ()
) -> list[Change]:
    """`stale` are the ids of values that count as changed wherever they are."""
    if isinstance(old, list) or isinstance(new, list):
        unchanged = len(old) == len(new) and (
            pointers(old) == pointers(new) or all(map(same, old, new))
        )
        if unchanged and not (stale and any(id(value) in stale for value in new)):
            return []
        return [Change(owner, facet, None, old, new)]
    if not stale and pointers(new).startswith(pointers(old)):  # As usual, no key has gone or moved.
        return _in_step(owner, facet, old, new)
    before = {_identified(key): (n, key, value) for n, (key, value) in enumerate(old.items())}
    changes, last = [], -1
    for key, value in new.items():
        position, _, was = before.pop(_identified(key), (len(old), key, ABSENT))
        moved = facet.is_ordered and position < last
        last = max(last, len(old) if moved else position)
        if moved or id(value) in stale or not same(was, value):
            changes.append(Change(owner, facet, key, was, value, moved))
    return [Change(owner, facet, key, was, ABSENT) for _, key, was in before.values()] + changes


def _in_step(owner: Any, facet: Facet, old: dict[Any, Any], new: dict[Any, Any]) -> list[Change]:
    """Only the slots that hold another object cost a step of Python."""
    if pointers(old.values()) == pointers(new.values()):
        return []
    before = [*old.values(), *itertools.repeat(ABSENT, len(new) - len(old))]
    slots = zip(new, before, new.values(), strict=True)
    others = itertools.compress(slots, map(operator.is_not, before, new.values()))
    return [Change(owner, facet, key, was, now) for key, was, now in others if not same(was, now)]


def by_object(changes: list[Change]) -> list[list[Change]]:
    groups: dict[tuple[int, Facet], list[Change]] = {}
    for change in changes:
        groups.setdefault((id(change.owner), change.facet), []).append(change)
    return list(groups.values())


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
