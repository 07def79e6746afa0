"""Virtual subclasses, as made by `numbers.Real.register(Decimal)`. C code keeps the registries.

Those that an import made go too, since nothing tells them apart. To register again does nothing.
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

Name = tuple[str, str]  # A class by name, so that the worker imports nothing for its sake.


def _find(name: Name) -> Any:
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):  # Not `getattr`, which could run a lazy import.
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _name_of(cls: type) -> Name | None:
    name = cls.__module__, cls.__qualname__
    return name if name[0] != "__main__" and _find(name) is cls else None


def _registered(base: type) -> list[type]:
    references = abc._get_dump(base)[0]  # type: ignore[attr-defined]
    return [cls for reference in references if (cls := reference()) is not None]


def _abstract_classes() -> Iterator[type]:
    classes: list[Any] = [object]
    for cls in classes:
        # By one base only, so that each is met once.
        below: list[type] = type.__subclasses__(cls)
        classes += [sub for sub in below if sub.__base__ is cls]
    return (
        cls for cls in classes if issubclass(type(cls), abc.ABCMeta) and "_abc_impl" in vars(cls)
    )


@functools.lru_cache(maxsize=1)
def _search(_token: object) -> tuple[list[tuple[Name, Name]], list[tuple[Name, Any]]]:
    """The token changes with each registration. A notebook's own ABC carries its registry."""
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
    named, unnamed = _search(module.get_cache_token())
    alive = ((base, reference()) for base, reference in unnamed)
    return {**dict.fromkeys(named), **{(b, id(cls)): cls for b, cls in alive if cls is not None}}


def _put(_: Any, names: tuple[Name, Any], cls: type | None) -> None:
    def register(_: Any) -> None:
        base, subclass = _find(names[0]), _find(names[1]) if cls is None else cls
        is_found = isinstance(base, abc.ABCMeta) and subclass is not None
        if is_found and id(subclass) not in map(id, _registered(base)):
            abc.ABCMeta.register(base, subclass)

    home = names[1][0] if cls is None else "abc"
    when_imported(home, lambda _: when_imported(names[0][0], register))


SETTINGS: Table = {"virtual subclasses": Entries("abc", _read, _put, only_added=True)}
