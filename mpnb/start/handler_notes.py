"""Finds an exit handler's *notes*: the objects that its code can reach by name."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from mpnb.state.modules import baseline, changes, exclusions, library_code
from mpnb.state.modules.accessors import (
    VARIABLES,
    Accessor,
    Contents,
    bases_of,
    class_dict,
    slots_of,
)
from mpnb.state.modules.changes import Change

_SEARCH_LIMIT = 1000  # Objects.


class Notes:
    """What a handler's notes hold at one moment. Only objects that the baseline watches count."""

    def __init__(self, roots: list[object], package: str) -> None:
        """Search from the handler and its arguments, through the code of its own package."""
        self._package = package
        self._names: set[str] = set()
        count = -1
        while count != len(self._names):  # A new name may lead on from an object already passed.
            count = len(self._names)
            self._saved: list[tuple[object, Accessor, Contents]] = []
            waiting, seen = list(roots), set()
            for value in itertools.islice(waiting, _SEARCH_LIMIT):  # It grows as the loop goes.
                if id(value) not in seen:
                    seen.add(id(value))
                    waiting += self._visit(value)

    def _counts(self, accessor: Accessor, key: object) -> bool:
        return not accessor.is_named or key in self._names

    def _save(self, owner: object, accessor: Accessor) -> Iterator[object]:
        """Save what an accessor holds, and yield the values that the handler may use."""
        contents = accessor.read(owner)
        self._saved.append((owner, accessor, contents))
        return (value for key, value in slots_of(contents) if self._counts(accessor, key))

    def _visit(self, value: Any) -> Iterator[object]:
        """Yield what the handler may reach through this object."""
        kind = type(value)
        if kind is MethodType:
            yield from (value.__func__, value.__self__)
        elif kind is functools.partial:
            yield from (value.func, *value.args, *value.keywords.values())
        elif kind is FunctionType:
            if exclusions.home_of(value) == self._package:
                for code in library_code.with_nested(value.__code__):
                    self._names.update(code.co_names)
                yield from value.__closure__ or ()
                yield sys.modules.get(value.__globals__.get("__name__", ""))
        elif issubclass(kind, ModuleType):
            if exclusions.package_of(baseline.module_of(value)) == self._package:
                yield from self._save(value, VARIABLES)
        elif baseline.is_placed(id(value)):
            for accessor in baseline.watched_accessors(value):
                yield from self._save(value, accessor)
            for attributes in map(class_dict, bases_of(kind)):
                yield from (attributes[name] for name in self._names & attributes.keys())

    def values(self) -> list[object]:
        """Return what the notes held when they were read."""
        return [value for _, _, contents in self._saved for _, value in slots_of(contents)]

    def changes(self) -> list[Change]:
        """Return what has changed in the notes since they were read."""
        return [
            change
            for owner, accessor, before in self._saved
            for change in changes.between(owner, accessor, before, accessor.read(owner))
            if self._counts(accessor, change.key)
        ]
