"""Says where a placed object is, so that another process can find its own version of it.

The kernel makes an address, such as `config.CODECS['raw']`, and a worker resolves it. Both go by
their baselines, so an address still leads to an object that has since been replaced.
"""

from __future__ import annotations

import enum
import functools
import importlib
import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, cast

from mpnb.namespace import identity
from mpnb.serialize import paths
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction
from mpnb.state import imports
from mpnb.state.modules import accessors, baseline
from mpnb.state.modules.accessors import VARIABLES, Accessor, module_dict
from mpnb.state.modules.changes import UNKNOWN

_MOST_FEATURES = 8  # Of one element.

# In a worker, by package: why its update cannot be applied. `updates` takes each one out.
unresolved: dict[str, LookupError] = {}


class Step(NamedTuple):
    """The move from an object to one that it holds."""

    accessor: Accessor
    key: Any
    # What identifies a list's element, since a list that was made from a set has another order in
    # each process.
    features: object = None


class Address(NamedTuple):
    """The steps from a module to one of the objects that an import made."""

    module: str
    steps: tuple[Step, ...] = ()
    after: tuple[str, ...] = ()  # Other modules whose imports may have put the objects there.

    def __str__(self) -> str:
        return self.module + "".join(step.accessor.text(step.key) for step in self.steps)

    def then(self, accessor: Accessor, key: object) -> Address:
        return self._replace(steps=(*self.steps, Step(accessor, key)))


def is_portable(key: Any) -> bool:
    """Whether another process can look this key up in a dict that it made for itself."""
    kind = type(key)
    if kind is tuple:
        return all(map(is_portable, key))
    if issubclass(kind, enum.Enum):
        return identity.is_importable(kind)
    return kind in paths.ATOMS or (identity.is_definition(key) and identity.is_importable(key))


def features_of(value: Any) -> object:
    """Return what tells an element from its siblings: its name, or the texts its import gave it."""
    kind = type(value)
    if kind in paths.ATOMS:
        return value if kind is str else kind.__name__
    if kind is FunctionType:
        return value.__code__.co_qualname, value.__code__.co_firstlineno
    if issubclass(kind, type):
        return accessors.qualified_name_of(value)
    if kind is tuple:
        return tuple(map(features_of, value[:_MOST_FEATURES]))
    texts: list[tuple[str, str]] = []
    for accessor in accessors.of_instances(kind):
        if accessor in (accessors.ATTRIBUTES, accessors.SLOTS, accessors.ITEMS):
            slots = accessors.slots_of(as_imported(value, accessor))
            texts += [(key, text) for key, text in slots if type(key) is type(text) is str]
    return features_of(kind), tuple(sorted(texts)[:_MOST_FEATURES])


def as_imported(owner: object, accessor: Accessor) -> Any:
    """Return the original of this accessor or, if there is none, what the owner holds now."""
    before = baseline.original(owner, accessor)
    return accessor.read(owner) if before is None else before


def step_to(value: object, accessor: Accessor, key: object) -> Step:
    """Return the step to `value`, which its holder has under this key."""
    is_element = type(key) is int and not (accessor.is_named or accessor.is_ordered)
    return Step(accessor, key, features_of(value) if is_element else None)


def address_of(value: object) -> Address | None:
    """Return an object's address, or None if another process could not find it."""
    lineage = baseline.lineage(value)
    if not lineage or lineage[-1].owner is not None:  # It does not lead up to a module.
        return None
    if not all(is_portable(place.key) for place in lineage):
        return None
    *places, module_place = lineage
    on_the_way = [value, *(place.owner for place in places)]
    steps = [
        step_to(held, place.accessor, place.key)
        for held, place in zip(on_the_way, places, strict=False)
    ]
    after = (name for held in on_the_way for name in baseline.made_by_imports(held))
    return Address(module_place.key, tuple(reversed(steps)), tuple(dict.fromkeys(after)))


def _find_element(elements: list[object], step: Step) -> object:
    """Find an element by its features, first at its index. Raise `ValueError` unless one fits."""
    elements = list(map(baseline.dereference, elements))
    if step.key < len(elements) and features_of(elements[step.key]) == step.features:
        return elements[step.key]
    [found] = [element for element in elements if features_of(element) == step.features]
    return found


def take(owner: object, step: Step) -> object:
    """Take one step: return what this process's import put there, even if it has been replaced."""
    try:
        before = as_imported(owner, step.accessor)
        if step.features is not None:
            return _find_element(before, step)
        found = baseline.dereference(before[step.key]) if step.key in before else UNKNOWN
        return step.accessor.get(owner, step.key) if found is UNKNOWN else found
    except (TypeError, AttributeError, ValueError):
        raise LookupError from None


def _follow(module: ModuleType, address: Address) -> object:
    """Import the modules that an address comes after, and take its steps.

    Not every library that it names need have had a part in it. So one whose import writes the
    user's files is imported only if the address leads nowhere without it.
    """
    for name in address.after:
        (imports.import_quietly if name in imports.own_modules() else imports.import_ahead)(name)
    try:
        return functools.reduce(take, address.steps, cast(object, module))
    except LookupError:
        for name in address.after:
            imports.import_quietly(name)
        return functools.reduce(take, address.steps, cast(object, module))


def resolve(address: Address, kind: str | None = None) -> object:
    """Return a worker's own object at this address. `kind` is the name its class must have."""
    module = importlib.import_module(address.module)
    try:
        value = _follow(module, address)
    except LookupError:
        raise LookupError(f"a fresh import makes no {address}") from None
    if kind is not None and type(value).__name__ != kind:
        raise LookupError(f"a fresh import makes another kind of {address}")
    return value


def resolve_in_update(package: str, address: Address, kind: str) -> object:
    """Do as `resolve` does, but note a failure in `unresolved` and return a placeholder.

    To raise would lose the rest of the pickle, which other pickles may need.
    """
    try:
        return resolve(address, kind)
    except LookupError as error:
        unresolved.setdefault(package, LookupError(*error.args))
        return _Missing(str(error))


class _Missing:
    """A placeholder for an object that this process's import did not make."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> Any:
        raise LookupError(self._reason)


def resolve_as_now(address: Address) -> object:
    """Return what a worker has at this address once the module has been given its changes."""
    value = importlib.import_module(address.module)
    for step in address.steps:
        value = step.accessor.get(value, step.key)
    return value


def reduce_replaced(_pickler: BasePickler, value: Any) -> Reduction:
    """Pickle, by its address, a built-in or a class that has been replaced in its module.

    Its name now leads to the replacement, such as a wrapper that calls it.
    """
    name = getattr(value, "__module__", None)
    key = value.__qualname__
    module = sys.modules.get(name) if type(name) is str else None
    if not issubclass(type(module), ModuleType) or module_dict(module).get(key) is value:
        return NotImplemented  # type: ignore[no-any-return]
    before: Any = baseline.original(module, VARIABLES) or {}
    if before.get(key) is value or (before.get(key) is UNKNOWN and type(value) is type(len)):
        return resolve, (Address(str(name)).then(VARIABLES, key),)
    return NotImplemented  # type: ignore[no-any-return]
