"""Finds a list's element in another process, where the list may be in another order.

A list that was made from a set is ordered by hashes, and one that imports add to by their order.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from mpnb.serialize import paths
from mpnb.state.modules import facets
from mpnb.state.modules.facets import Contents, Facet

Reader = Callable[[Any, Facet], Contents | None]  # An object's contents as it was imported.
_TEXTS = 8


class Likeness(NamedTuple):
    features: object
    is_certain: bool  # They are the same in every process, which an object's texts need not be.
    among: int


def _features(value: Any, original: Reader) -> object:
    kind = type(value)
    if kind in paths.ATOMS:
        return value
    if kind is FunctionType:
        return value.__code__.co_qualname, value.__code__.co_firstlineno, value.__name__
    if issubclass(kind, type):
        return vars(type)["__qualname__"].__get__(value)
    if kind is tuple:
        return tuple(_features(part, original) for part in value[:_TEXTS])
    texts: list[tuple[str, str]] = []
    for facet in facets.of_instances(kind):
        if facet in (facets.ATTRIBUTES, facets.SLOTS, facets.ITEMS):
            slots = facets.slots_of(original(value, facet) or facet.read(value))
            texts += [(key, text) for key, text in slots if type(key) is type(text) is str]
    return _features(kind, original), tuple(sorted(texts)[:_TEXTS])


def _is_certain(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return all(type(part) in paths.ATOMS or _is_certain(part) for part in value)
    return kind is FunctionType or issubclass(kind, type)


def of(value: object, among: int, original: Reader) -> Likeness:
    return Likeness(_features(value, original), _is_certain(value), among)


def find(elements: list[Any], index: int, wanted: Likeness, original: Reader) -> Any:
    def is_alike(element: object) -> bool:
        return _features(element, original) == wanted.features

    if index < len(elements) and is_alike(elements[index]):
        return elements[index]
    alike = list(filter(is_alike, elements))
    if len(alike) == 1:
        return alike[0]
    if alike or wanted.is_certain or len(elements) != wanted.among:
        raise LookupError
    return elements[index]
