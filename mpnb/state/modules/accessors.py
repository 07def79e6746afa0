"""Reads and writes the parts of an object that can change, without running its class's code.

An object has an accessor for each way in which it holds others: an instance of a subclass of `dict`
has one for its items and one for its attributes. Reading gives a shallow copy, as a dict of slots
or as a list. A slot here is any key of an accessor, and not only a name in `__slots__`.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterable
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

from mpnb.namespace import identity
from mpnb.namespace.identity import native_method
from mpnb.serialize.calls import Reduction

Contents = dict[Any, Any] | list[Any]

FUNCTION_PARTS = "__code__", "__defaults__", "__kwdefaults__"

_by_name: dict[str, Accessor] = {}  # Every accessor, for unpickling. It is never cleared.
# By id, each class that `per_type` has seen. When it is freed, it leaves all of `_type_tables`.
_cached_types: dict[int, weakref.ref[type]] = {}
_type_tables: list[dict[int, Any]] = [_cached_types]  # And each of `per_type`'s caches.
class_dict, module_dict = identity.class_dict, identity.module_dict
# These read a class without running its metaclass's code. The first includes the class itself.
bases_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
module_of_class: Callable[[type], object] = vars(type)["__module__"].__get__
name_of_class: Callable[[type], str] = vars(type)["__name__"].__get__
qualified_name_of: Callable[[type], str] = vars(type)["__qualname__"].__get__


def slots_of(contents: Contents) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values of what an accessor has read. A list's keys are its indices."""
    return contents.items() if isinstance(contents, dict) else enumerate(contents)


def describes_class(name: object, value: object) -> bool:
    """Whether a class attribute describes the class, and is not its data.

    Such attributes, like `__dataclass_fields__` or `_fields_`, are made along with the class.
    """
    is_special = type(name) is str and len(name) > 2 and name[0] == name[-1] == "_"
    return is_special and not is_descriptor(type(value))


class Accessor:
    """One way in which objects hold others, such as by attribute or by item.

    An accessor keeps nothing of any owner. It is pickled by its name, which is the same in every
    process.
    """

    is_named = False  # Its keys are names in code.
    is_ordered = False
    is_fixed = False  # It cannot change, but what it holds can.
    machinery: frozenset[str] = frozenset()  # Keys that Python keeps there for itself.

    # These tell `SavedSlots` how to check many owners without reading each.
    table: Callable[[Any], dict[object, object]] | None = None  # Gives the dict that has the slots.
    base: Any = None  # The built-in type that can iterate over the owner.
    shows_in_referents = False  # Any change alters `gc.get_referents(owner)`.

    def __init__(self, name: str) -> None:
        self.name = name
        _by_name[name] = self

    def __reduce__(self) -> Reduction:
        return named, (self.name,)

    def read(self, owner: object) -> Contents:
        """Return a shallow copy of the owner's slots."""
        raise NotImplementedError

    def get(self, owner: Any, key: Any) -> Any:
        return self.read(owner)[key]

    def put(self, owner: object, key: object, value: object) -> None:
        """Set one slot. A list is set as a whole, with the key None."""
        raise NotImplementedError

    def drop(self, owner: object, key: object) -> None:
        """Remove one slot."""
        raise NotImplementedError

    def text(self, key: object) -> str:
        """Return the key as code would spell it, such as `.name` or `['key']`, for messages."""
        if self.is_named:
            return f".{key}"
        return f"[{key!r:.60}]" if type(key) in (str, int) else ""


def named(name: str) -> Accessor:
    return _by_name[name]


class _Namespace(Accessor):
    """Names that are kept in a dict, which `namespace` finds for each owner."""

    is_named = True

    def __init__(self, name: str, namespace: Callable[[Any], dict[Any, Any]]) -> None:
        super().__init__(name)
        self.table = self._namespace = namespace

    def read(self, owner: object) -> dict[Any, Any]:
        return dict.copy(self._namespace(owner))

    def get(self, owner: object, key: object) -> Any:
        return self._namespace(owner)[key]

    def put(self, owner: object, key: object, value: object) -> None:
        self._namespace(owner)[key] = value

    def drop(self, owner: object, key: object) -> None:
        self._namespace(owner).pop(key, None)


class _Variables(_Namespace):
    """A module's variables."""

    machinery = frozenset({
        "__builtins__", "__spec__", "__loader__", "__path__", "__file__", "__cached__",
        "__name__", "__package__", "__warningregistry__", "__annotations__", "__annotate__",
        "__conditional_annotations__", "__doc__",
    })  # fmt: skip


class _ClassAttributes(_Namespace):
    machinery = frozenset({
        "__dict__", "__weakref__", "__slots__", "__slotnames__", "_abc_impl", "__module__",
        "__annotations__", "__annotate_func__", "__annotate__", "__annotations_cache__",
        "__classdictcell__", "__doc__", "__firstlineno__", "__static_attributes__",
    })  # fmt: skip

    def put(self, owner: object, key: object, value: object) -> None:
        native_method(type(owner), "__setattr__")(owner, key, value)

    def drop(self, owner: Any, key: object) -> None:
        if key in class_dict(owner):
            native_method(type(owner), "__delattr__")(owner, key)


class _Attributes(_Namespace):
    """An instance's `__dict__`."""

    is_ordered = True
    shows_in_referents = True  # This catches an assignment to `__dict__` itself.


class _ThreadLocal(_Namespace):
    """The attributes of a `threading.local`, as the current thread has them."""

    def __init__(self, name: str) -> None:
        # A subclass's `__init__` runs for a thread that has not used it yet.
        super().__init__(name, lambda owner: threading.local.__getattribute__(owner, "__dict__"))
        self.table = None  # Each thread has its own dict.


class _DictItems(Accessor):
    is_ordered = True
    table: Any = staticmethod(lambda owner: owner)

    def read(self, owner: Any) -> dict[Any, Any]:
        return owner.copy() if type(owner) is dict else dict(dict.items(owner))

    def get(self, owner: Any, key: object) -> Any:
        if not dict.__contains__(owner, key):  # Or a `defaultdict` would make it.
            raise KeyError(key)
        return dict.__getitem__(owner, key)

    def put(self, owner: object, key: object, value: object) -> None:
        native_method(type(owner), "__setitem__")(owner, key, value)

    def drop(self, owner: Any, key: object) -> None:
        if dict.__contains__(owner, key):
            native_method(type(owner), "__delitem__")(owner, key)


class _OrderedItems(_DictItems):
    shows_in_referents = True
    table = None

    def read(self, owner: Any) -> dict[Any, Any]:
        return dict(collections.OrderedDict.items(owner))


class _Sequence(Accessor):
    """The elements of a list or a deque."""

    def __init__(self, name: str, base: object) -> None:
        super().__init__(name)
        self.base = base

    def read(self, owner: object) -> list[Any]:
        return list(self.base.__iter__(owner))

    def put(self, owner: object, key: object, value: object) -> None:
        self.base.clear(owner)
        self.base.extend(owner, value)


class _SetMembers(Accessor):
    """A set's members, as keys whose values are None."""

    base = set

    def read(self, owner: Any) -> dict[Any, Any]:
        return dict.fromkeys(set.copy(owner))

    def put(self, owner: Any, key: object, value: object) -> None:
        set.add(owner, key)

    def drop(self, owner: Any, key: object) -> None:
        set.discard(owner, key)

    def text(self, key: object) -> str:
        return ""


class _SlotAttributes(Accessor):
    """The attributes that `__slots__` declares, and a `defaultdict`'s factory."""

    is_named = shows_in_referents = True

    def read(self, owner: object) -> dict[Any, Any]:
        contents = {}
        for name, slot in _slot_descriptors(type(owner)).items():
            try:  # noqa: SIM105 - this loop is hot.
                contents[name] = slot.__get__(owner)
            except AttributeError:
                pass
        return contents

    def put(self, owner: object, key: object, value: object) -> None:
        _slot_descriptors(type(owner))[key].__set__(owner, value)

    def drop(self, owner: object, key: object) -> None:
        with contextlib.suppress(AttributeError):
            _slot_descriptors(type(owner))[key].__delete__(owner)


class _FunctionParts(Accessor):
    """A function's code and defaults."""

    is_named = True

    def read(self, owner: Any) -> dict[Any, Any]:
        return {
            "__code__": owner.__code__,
            "__defaults__": owner.__defaults__,
            "__kwdefaults__": owner.__kwdefaults__,
        }

    def put(self, owner: object, key: Any, value: object) -> None:
        setattr(owner, key, value)


class _Cell(Accessor):
    """The contents of a closure's cell, under the key None."""

    shows_in_referents = True

    def read(self, owner: Any) -> dict[Any, Any]:
        try:
            return {None: owner.cell_contents}
        except ValueError:
            return {}

    def put(self, owner: Any, key: object, value: object) -> None:
        owner.cell_contents = value

    def drop(self, owner: Any, key: object) -> None:
        del owner.cell_contents


# By context variable, the token of the first `put`, with which `drop` can unset it.
# A spare clears this when it is reset.
first_tokens: dict[contextvars.ContextVar[object], contextvars.Token[object]] = {}


class _ContextValue(Accessor):
    """A context variable's value in the current context, under the key None."""

    def read(self, owner: Any) -> dict[Any, Any]:
        context = contextvars.copy_context()
        return {None: context[owner]} if owner in context else {}

    def put(self, owner: Any, key: object, value: object) -> None:
        first_tokens.setdefault(owner, owner.set(value))

    def drop(self, owner: Any, key: object) -> None:
        if owner in first_tokens:
            owner.reset(first_tokens.pop(owner))
        elif self.read(owner):  # Inherited by fork. Only its token could unset it.
            owner.set(contextvars.Context().run(owner.get))


class _Dispatch(Accessor):
    """The registry of a `singledispatch` function.

    It is written with `register`, which also clears the function's cache.
    """

    def read(self, owner: Any) -> dict[Any, Any]:
        return dict(owner.registry)

    def put(self, owner: Any, key: object, value: object) -> None:
        owner.register(key, value)

    def drop(self, owner: object, key: object) -> None:
        """Do nothing, since `singledispatch` has no way to unregister."""


class _Class(Accessor):
    """An instance's class, which `%autoreload` assigns."""

    shows_in_referents = True

    def read(self, owner: object) -> dict[Any, Any]:
        return {None: type(owner)}

    def put(self, owner: object, key: object, value: object) -> None:
        vars(object)["__class__"].__set__(owner, value)


class _FixedAttributes(Accessor):
    """Read-only attributes of a built-in type, such as a property's functions."""

    is_fixed = True

    def __init__(self, name: str, base: type, *parts: str) -> None:
        super().__init__(name)
        self._parts = {part: vars(base)[part].__get__ for part in parts}

    def read(self, owner: object) -> Contents:
        return {part: get(owner) for part, get in self._parts.items()}

    def text(self, key: object) -> str:
        return f".{key}"


class _TupleElements(Accessor):
    is_fixed = True

    def read(self, owner: Any) -> list[Any]:
        return list(tuple.__iter__(owner))


class _Closure(Accessor):
    """A function's cells, by the names of their variables."""

    is_fixed = True

    def read(self, owner: Any) -> dict[Any, Any]:
        return dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=False))

    def text(self, key: object) -> str:
        return f".<locals>.{key}"


class _Proxied(Accessor):
    """The mapping behind a `MappingProxyType`."""

    is_fixed = True

    def read(self, owner: object) -> dict[Any, Any]:
        return {None: gc.get_referents(owner)[0]}


VARIABLES = _Variables("variables", module_dict)
CLASS_ATTRIBUTES = _ClassAttributes("class", lambda cls: gc.get_referents(class_dict(cls))[0])
ATTRIBUTES = _Attributes("attributes", lambda owner: _dict_getter(type(owner))(owner))
FUNCTION = _FunctionParts("function")
FUNCTION_ATTRIBUTES = _Namespace("function attributes", vars)
SLOTS = _SlotAttributes("slots")
CLOSURE = _Closure("closure")
DISPATCH = _Dispatch("dispatch")
CLASS = _Class("type")
MEMBERS = _SetMembers("members")
THREAD_LOCAL = _ThreadLocal("thread-local")
ITEMS = _DictItems("items")
CONTEXT_VALUE = _ContextValue("context")

# The built-in types whose whole state can be read, each with the accessor that it adds, if any.
_OF_BASE: dict[type, Accessor | None] = {
    object: None,
    SimpleNamespace: None,
    collections.OrderedDict: _OrderedItems("ordered items"),
    collections.defaultdict: ITEMS,
    dict: ITEMS,
    list: _Sequence("list", list),
    collections.deque: _Sequence("deque", collections.deque),
    set: MEMBERS,
    CellType: _Cell("cell"),
    threading.local: THREAD_LOCAL,
    contextvars.ContextVar: CONTEXT_VALUE,
    tuple: _TupleElements("tuple"),
    MappingProxyType: _Proxied("proxied"),
    functools.partial: _FixedAttributes("partial", functools.partial, "func", "args", "keywords"),
    MethodType: _FixedAttributes("method", MethodType, "__func__", "__self__"),
    property: _FixedAttributes("property", property, "fget", "fset", "fdel"),
    staticmethod: _FixedAttributes("staticmethod", staticmethod, "__func__"),
    classmethod: _FixedAttributes("classmethod", classmethod, "__func__"),
}
# The code that all `singledispatch` functions share.
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def drop_key(tables: Iterable[dict[int, Any]], key: int, _reference: object) -> None:
    """Remove an id from these tables. The last argument lets this be a weak callback."""
    for table in tables:
        table.pop(key, None)


def per_type(work_out: Callable[..., object]) -> Any:
    """Cache a function of one class.

    Unlike `functools.cache`, this lets classes be freed, and calls no metaclass's `__hash__`.
    """
    found: dict[int, object] = {}
    _type_tables.append(found)

    @functools.wraps(work_out)
    def cached(kind: type) -> object:
        try:
            return found[id(kind)]
        except KeyError:
            key = id(kind)
            if key not in _cached_types:
                on_freed = functools.partial(drop_key, _type_tables, key)
                _cached_types[key] = weakref.ref(kind, on_freed)
            return found.setdefault(key, work_out(kind))

    return cached


def forget_types(kinds: Iterable[type]) -> None:
    """Drop what `per_type` knows of these classes, as an answer may refer to its class."""
    for kind in kinds:
        drop_key(_type_tables, id(kind), None)


@per_type
def _full_name(cls: type) -> str:
    has_module = identity.is_native(cls) or "__module__" in class_dict(cls)
    return f"{module_of_class(cls)}.{name_of_class(cls)}" if has_module else ""


def names_of(kind: type) -> set[str]:
    """Return the full names of a class and its bases."""
    return set(map(_full_name, bases_of(kind)))


@per_type
def native_base(kind: type) -> type:
    """Return the nearest base written in C, which says how an instance keeps its state."""
    return next(filter(identity.keeps_state_in_c, bases_of(kind)))


@per_type
def is_descriptor(kind: type) -> bool:
    return any("__get__" in class_dict(base) for base in bases_of(kind))


def shows_all_its_state(kind: type) -> bool:
    """Whether this file's accessors can read all that an instance of this class holds."""
    return native_base(kind) in _OF_BASE


@per_type
def _dict_getter(kind: type) -> Any:
    """Return the built-in getter of an instance's `__dict__`, or None if there is none."""
    for base in bases_of(kind):
        descriptor: Any = class_dict(base).get("__dict__")
        if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType):
            return descriptor.__get__
    return None


@per_type
def _slot_descriptors(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(bases_of(kind))
        if "__slots__" in class_dict(base) or base is collections.defaultdict
        for name, slot in class_dict(base).items()
        if type(slot) is MemberDescriptorType and slot.__objclass__ is base
    }


@per_type
def of_instances(kind: type) -> tuple[Accessor, ...]:
    """Return the accessors of this class's instances."""
    base = native_base(kind)
    of_base, is_listed = _OF_BASE.get(base), kind is base and base in _OF_BASE
    found = [of_base] if of_base else []
    has_dict = _dict_getter(kind) and not is_listed and of_base is not THREAD_LOCAL
    if has_dict or kind is SimpleNamespace:
        found.append(ATTRIBUTES)
    if _slot_descriptors(kind):
        found.append(SLOTS)
    return tuple(found)


def of_definition(definition: Any) -> tuple[Accessor, ...]:
    """Return the accessors of a function or a class."""
    if type(definition) is not FunctionType:
        return () if identity.is_native(definition) else (CLASS_ATTRIBUTES,)
    if definition.__code__ is _DISPATCHER:
        return (DISPATCH,)
    parts = FUNCTION, FUNCTION_ATTRIBUTES
    return (*parts, CLOSURE) if definition.__closure__ else parts
