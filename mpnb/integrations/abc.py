"""Copies virtual subclasses, as made by `numbers.Real.register(Decimal)`, to workers.

C code keeps these registries, so they are sent as a setting. Registrations that an import made are
sent too, since nothing tells them apart. That is harmless: to register again does nothing.
"""

from __future__ import annotations

import abc
import functools
import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mpnb.namespace.ownership import is_users_code
from mpnb.state.settings import Entries, Table, when_imported

# A class's module and qualified name. Unlike the class, these unpickle without an import.
Name = tuple[str, str]


def _find(name: Name) -> Any:
    """Return the class of that name, or None if it has not been imported."""
    module, qualified_name = name
    found: object = sys.modules.get(module)
    for part in qualified_name.split("."):  # Not `getattr`, which could run a lazy import.
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _name_of(cls: type) -> Name | None:
    """Return the name by which a worker can find a class, or None if it has no such name."""
    name = cls.__module__, cls.__qualname__
    return name if name[0] != "__main__" and _find(name) is cls else None


def _registered(base: type) -> list[type]:
    references = abc._get_dump(base)[0]  # type: ignore[attr-defined]
    return [cls for reference in references if (cls := reference()) is not None]


def _abstract_classes() -> Iterator[type]:
    classes: list[Any] = [object]
    for cls in classes:  # The list grows as it is walked.
        # A class is reached through only one of its bases, so that it is met once.
        below: list[type] = type.__subclasses__(cls)
        classes += [sub for sub in below if sub.__base__ is cls]
    return (
        cls for cls in classes if issubclass(type(cls), abc.ABCMeta) and "_abc_impl" in vars(cls)
    )


@functools.lru_cache(maxsize=1)
def _search(_token: object) -> tuple[list[tuple[Name, Name]], list[tuple[Name, Any]]]:
    """List all registrations: those whose subclass has a name, then the user's other classes.

    The token is only the cache's key, and changes with each registration. An ABC that the notebook
    defines is left out, because its registry is pickled with it.
    """
    named, unnamed = [], []
    for base in _abstract_classes():
        if (subclasses := _registered(base)) and (base_name := _name_of(base)):
            for cls in subclasses:
                if name := _name_of(cls):
                    named.append((base_name, name))
                elif is_users_code(cls):
                    unnamed.append((base_name, weakref.ref(cls)))
    return sorted(named), unnamed


def _read(module: ModuleType) -> dict[tuple[Name, Name | int], type | None]:
    """Return an entry for each registration. Its value is the subclass, if that has no name."""
    named, unnamed = _search(module.get_cache_token())
    registrations: dict[tuple[Name, Name | int], type | None] = dict.fromkeys(named)
    for base_name, reference in unnamed:
        if (cls := reference()) is not None:
            registrations[base_name, id(cls)] = cls
    return registrations


def _put(_: ModuleType, names: tuple[Name, Any], cls: type | None) -> None:
    """Register a subclass, once the worker has imported the modules of both classes."""
    base_name, subclass_name = names

    def register(_: ModuleType) -> None:
        base = _find(base_name)
        subclass = _find(subclass_name) if cls is None else cls
        is_found = isinstance(base, abc.ABCMeta) and subclass is not None
        if is_found and id(subclass) not in map(id, _registered(base)):
            abc.ABCMeta.register(base, subclass)

    # A subclass that came by value has no import to wait for, and `abc` is always there.
    subclass_module = subclass_name[0] if cls is None else "abc"
    when_imported(subclass_module, lambda _: when_imported(base_name[0], register))


SETTINGS: Table = {"virtual subclasses": Entries("abc", _read, _put, starts_empty=True)}
