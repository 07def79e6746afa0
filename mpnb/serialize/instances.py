"""Pickle instances that plain pickle would rebuild wrongly, by running their class's own code.

Fork copies an instance's memory. Pickle calls `__new__`, `__getstate__`, `__setitem__` and others,
which may fail, or leave something out. `reducer_for` finds the classes for which that matters. Enum
members and exceptions have their own reducers at the end.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import enum
from collections.abc import Callable
from pickle import UnpicklingError
from types import FunctionType, MemberDescriptorType
from typing import Any

from mpnb.namespace import identity, ownership
from mpnb.namespace.identity import native_method
from mpnb.serialize import paths
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.raw_handles import HandleUse

_IMMUTABLE: tuple[object, ...] = (tuple, frozenset, str, bytes, int, float)
_MAPPINGS: tuple[object, ...] = (collections.OrderedDict, collections.defaultdict, dict)
_BASES = (*_IMMUTABLE, *_MAPPINGS, list, set, collections.deque, object)
_PLAIN = (*_BASES, bool, type(None))
_GENERATORS = "Random", "RandomState", "Generator"
_PICKLE_METHODS = [
    "__reduce__",
    "__reduce_ex__",
    "__getstate__",
    "__setstate__",
    "__getnewargs__",
    "__getnewargs_ex__",
]


def _defines(cls: type, *names: str) -> bool:
    """Whether the class, or a base other than the built-in ones, defines any of these names."""
    return any(name in vars(base) for base in cls.__mro__ if base not in _BASES for name in names)


def _new_needs_arguments(cls: type) -> bool:
    new: object = cls.__new__
    return type(new) is FunctionType and new.__code__.co_argcount - len(new.__defaults__ or ()) > 1


def _builtin_base(cls: type) -> Any:
    """Return the built-in type that holds an instance's state, or None if it is not in `_BASES`."""
    base = next(filter(identity.keeps_state_in_c, cls.__mro__))
    return base if base in _BASES else None


def reducer_for(cls: type) -> Callable[[BasePickler, Any], Reduction] | None:
    """Choose a reducer for the instances of a class, or None if plain pickle needs no help."""
    if (base := _builtin_base(cls)) is None:
        return None
    if not (cls.__module__ == "__main__" or ownership.is_users(str(cls.__module__))):
        return _reducer_for_library_class(cls, base)
    if _defines(cls, *_PICKLE_METHODS):
        is_users = ownership.is_users_code(cls.__getstate__)
        simple = base is object and not _defines(cls, "__reduce__", "__reduce_ex__", "__new__")
        return _reduce_with_what_was_dropped if is_users and simple else None
    if base is not object or _defines(cls, "__new__", "__getattr__", "__getattribute__"):
        return _reduce_as_it_is
    is_hashed = cls.__hash__ is not None and _defines(cls, "__hash__")
    if _defines(cls, "__slots__"):  # Pickle sets slots with `setattr`, and fills a `__dict__`.
        return _reduce_as_it_is if is_hashed or _defines(cls, "__setattr__") else None
    return reduce_hashable if is_hashed else None


def _reducer_for_library_class(
    cls: type, base: type
) -> Callable[[BasePickler, Any], Reduction] | None:
    """Choose as `reducer_for` does, for a class that is not the user's."""
    # The classes of a manager's proxies and of `Value`s are made at run time too, but their own
    # pickling is what shares them.
    if any(str(part.__module__).startswith("multiprocess") for part in cls.__mro__):
        return None
    if identity.is_native(cls):
        return None
    # Pickle would ask `__getattr__` for `__setstate__`, before the instance has any attributes.
    # It would also make and fill a container through methods that may refuse, or convert again.
    is_hooked = base is not object or _defines(cls, "__getattr__", "__setattr__")
    is_hooked |= _new_needs_arguments(cls)
    is_unprepared = is_hooked and not _defines(cls, *_PICKLE_METHODS)
    if is_unprepared or not identity.is_importable(cls):
        return _reduce_with_its_class
    may_drop = type(cls.__getstate__) is FunctionType and base is object
    is_simple = not _defines(
        cls, "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__"
    )
    if may_drop and is_simple and _defines(cls, "__len__"):
        return _reduce_checking_length
    return None


def pickles_itself(cls: type) -> bool:
    """Whether pickling an instance calls a method that is written in Python."""
    own = map(identity.class_dict, cls.__mro__)
    names = "__reduce__", "__reduce_ex__", "__getstate__"
    return any(type(methods.get(name)) is FunctionType for methods in own for name in names)


def holds_only_atoms(value: object) -> bool:
    return paths.ATOMS.issuperset(map(type, vars(value).values()))


def reduce_hashable(pickler: BasePickler, value: object) -> Reduction:
    """Reduce an instance that has its own `__hash__`. Pickle needs help only in a cycle."""
    return NOT_IMPLEMENTED if holds_only_atoms(value) else _reduce_as_it_is(pickler, value)


def _attributes(value: object) -> tuple[Any, dict[str, Any]]:
    """Return an instance's own `__dict__`, or None, and the values of its slots."""
    slots = {}
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            with contextlib.suppress(AttributeError):
                if type(slot).__name__ == "member_descriptor":
                    slots[name] = slot.__get__(value)
    try:
        return object.__getattribute__(value, "__dict__"), slots
    except AttributeError:
        return None, slots


def _is_atom(value: object) -> bool:
    return type(value) in paths.ATOMS or (type(value) is tuple and all(map(_is_atom, value)))


def _reduce_as_it_is(pickler: BasePickler, value: Any) -> Reduction:
    """Copy an instance as fork does, calling no `__new__`, `__getattr__` or `__setitem__`."""
    cls = type(value)
    base = _builtin_base(cls)
    new = getattr(cls.__new__, "__code__", None)
    if base is object and new and new.co_argcount == 1 and not pickler.is_state:
        return NOT_IMPLEMENTED  # Such as a singleton: as an argument it becomes the worker's own.
    own, slots = _attributes(value)
    seed: tuple[object, ...] = ()  # The arguments of an immutable base's `__new__`.
    items: object = None  # A mutable base's contents, and its `default_factory` or `maxlen`.
    if base is frozenset:
        seed = (list(base.__iter__(value)),)
    elif base in _IMMUTABLE:
        seed = base.__getnewargs__(value)
    elif base in _MAPPINGS:
        pairs = list(base.items(value))
        has_factory = base is collections.defaultdict
        items = pairs, getattr(value, "default_factory", None) if has_factory else None
    elif base is not object:
        members = list(base.__iter__(value))
        items = members, value.maxlen if base is collections.deque else None
    # In a cycle the instance may be put in a set before it is whole. Its hash may need its simple
    # attributes, so those are set as soon as it is made.
    hashed = _defines(cls, "__hash__") and own is not value
    early = {n: v for n, v in {**(own or {}), **slots}.items() if _is_atom(v)} if hashed else {}
    return _make, (cls, base, seed, early), (base, own, slots, items), None, None, _fill


def reduce_global_as_it_is(pickler: BasePickler, value: object) -> Reduction:
    """Copy a global's memory, where a library's pickling loses what a forked worker would have."""
    return _reduce_as_it_is(pickler, value) if pickler.is_state else NOT_IMPLEMENTED


def _reduce_with_its_class(pickler: BasePickler, value: object) -> Reduction:
    """Copy a global's memory, for a library's class that pickle would not rebuild.

    For example, a class that a library makes for one object, as pint does for a registry, cannot be
    imported. So the library's own pickling gives an instance of some other class.
    """
    if pickler.is_state and (
        not _defines(type(value), *_PICKLE_METHODS) or pickler.can_cross(_attributes(value), value)
    ):
        return _reduce_as_it_is(pickler, value)
    return NOT_IMPLEMENTED


def _reduce_checking_length(pickler: BasePickler, value: Any) -> Reduction:
    """Reduce a library's container so that the receiver checks its length.

    The container may keep its entries behind a handle that its pickling leaves out, and so arrive
    empty. The handle may also be opened again, so only the worker can tell.
    """
    own = _attributes(value)[0]
    if not (pickler.is_state and own) or pickler.follows_pickle:
        return NOT_IMPLEMENTED
    handles = [name for name, item in own.items() if _may_be_handle(item)]
    if not handles or not isinstance(state := value.__getstate__(), dict):
        return NOT_IMPLEMENTED
    dropped = (own[name] for name in handles if state.get(name) is None)
    with contextlib.suppress(TypeError, NotImplementedError):  # It has no length after all.
        if not all(pickler.can_cross(item, value) for item in dropped):
            new = copyreg.__newobj__  # type: ignore[attr-defined]
            return new, (type(value),), (state, len(value)), None, None, _fill_checking_length
    return NOT_IMPLEMENTED


def _may_be_handle(item: object) -> bool:
    return type(item) not in _PLAIN and type(item).__module__ not in ("numpy", "builtins")


def _fill_checking_length(value: Any, packed: tuple[dict[str, object], int]) -> None:
    state, length = packed
    set_state = getattr(value, "__setstate__", vars(value).update)
    set_state(state)
    if len(value) != length:
        kind = type(value).__qualname__
        raise UnpicklingError(f"{kind}'s own pickling gave {len(value)} items of its {length}")


def _make(cls: type, base: type, seed: tuple[object, ...], early: dict[str, object]) -> object:
    value = base.__new__(cls, *seed)
    for name, item in early.items():
        with contextlib.suppress(AttributeError):
            object.__setattr__(value, name, item)
    return value


def _fill(value: Any, state: tuple[Any, ...]) -> None:
    base, own, slots, items = state
    if own is value:  # A dict whose keys are its attributes.
        object.__setattr__(value, "__dict__", value)
    elif own:
        object.__getattribute__(value, "__dict__").update(own)
    for name, item in slots.items():
        object.__setattr__(value, name, item)
    if base in _MAPPINGS:
        pairs, default_factory = items
        if base is collections.defaultdict:
            base.__init__(value, default_factory)
        else:
            base.__init__(value)
        for key, item in pairs:
            base.__setitem__(value, key, item)
    elif items:
        members, maxlen = items
        if base is collections.deque:
            base.__init__(value, members, maxlen)
        else:
            base.__init__(value, members)


def _all_attributes(value: object) -> dict[str, Any]:
    own, slots = _attributes(value)
    return {**(own or {}), **slots}


def _reduce_with_what_was_dropped(pickler: BasePickler, value: Any) -> Reduction:
    """Reduce a global with the attributes that its `__getstate__` leaves out or empties.

    A forked child would have those too.
    """
    # A probe from here need not try what is dropped in turn, which can always be left out.
    if not pickler.is_state or pickler.follows_pickle or pickler.taken_for_granted:
        return NOT_IMPLEMENTED
    state = value.__getstate__()
    sent = state if isinstance(state, dict) else {}
    dropped = {
        name: item
        for name, item in _all_attributes(value).items()
        if item is not None and sent.get(name) is not item
    }
    for name in _left_to_each_worker(pickler, value, dropped):
        del dropped[name]
    pickler.bypasses_getstate |= bool(dropped)
    return object.__new__, (type(value),), (state, dropped), None, None, _fill_dropped


def _left_to_each_worker(pickler: BasePickler, owner: object, dropped: dict[str, Any]) -> set[str]:
    """Name the attributes that `__getstate__` drops, and that must stay dropped.

    These are handles and their flags. Code that spawns without mpnb also drops a random generator,
    so that no two workers share it.
    """
    cls = type(owner)
    use: HandleUse = pickler.once(cls.__mro__, lambda: HandleUse(cls))
    tried: dict[int, tuple[object, bool]] = pickler.once(_left_to_each_worker, dict)

    def can_cross(item: object) -> bool:  # Many instances may drop one object, such as a parent.
        if id(item) not in tried:
            tried[id(item)] = item, pickler.can_cross(item, owner)
        return tried[id(item)][1]

    left = {
        name
        for name, item in dropped.items()
        if use.is_handle(item)
        or (type(item).__name__ in _GENERATORS and identity.is_importable(cls))
        or not (_is_atom(item) or pickler.has_packed(item) or can_cross(item))
    }
    return left | {name for name, item in dropped.items() if use.is_flag_for(left, name, item)}


def _set_state(value: Any, state: Any) -> None:
    """Give an instance its state as pickle does."""
    if hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
        return
    own, slots = state if isinstance(state, tuple) else (state, None)
    if own:
        vars(value).update(own)
    for name, item in (slots or {}).items():
        setattr(value, name, item)


def _fill_dropped(value: Any, packed: tuple[Any, dict[str, object]]) -> None:
    state, dropped = packed
    if state is not None:
        _set_state(value, state)
    sent = state if isinstance(state, dict) else {}
    own, now = _attributes(value)[0], _all_attributes(value)
    for name, item in dropped.items():
        # What `__setstate__` has opened afresh stays. Plain data is as the notebook has it.
        if type(now.get(name)) in _PLAIN or (name in sent and now.get(name) is sent[name]):
            if type(getattr(type(value), name, None)) is MemberDescriptorType:
                object.__setattr__(value, name, item)
            else:
                own[name] = item


def reduce_enum_member(_pickler: BasePickler, member: enum.Enum) -> Reduction:
    """Reduce a member of an enum that goes by value.

    The members are among the enum's attributes, so they must be made before the enum is whole.
    """
    cls: Any = type(member)
    if identity.is_importable(cls):
        return NOT_IMPLEMENTED
    base = cls._member_type_
    if base is object:
        arguments: tuple[object, ...] = ()
    elif hasattr(base, "__getnewargs__"):
        arguments = base.__getnewargs__(member)
    else:
        arguments = member._value_ if isinstance(member._value_, tuple) else (member._value_,)
    key = cls, member._name_, member._value_, arguments
    return _make_member, key, vars(member), None, None, _fill_member


def _make_member(
    cls: Any, name: str | None, value: object, arguments: tuple[object, ...]
) -> object:
    if "_member_map_" in vars(cls):  # The enum is whole already.
        return cls._member_map_[name] if name in cls._member_map_ else cls(value)
    base = next(b for b in cls.__mro__ if not issubclass(b, enum.Enum) and "__new__" in vars(b))
    member = native_method(base, "__new__")(cls, *arguments)
    vars(member).update(_name_=name, _value_=value)
    return member


def _fill_member(member: enum.Enum, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        vars(member).setdefault(name, value)


def reduce_exception(pickler: BasePickler, error: BaseException) -> Reduction:
    """Reduce an exception so that no `__init__` written in Python is called.

    Plain pickle calls the class with `args`, which is wrong if the class has its own `__init__`.
    """
    cls = type(error)
    if cls.__module__ == "builtins" or any(
        isinstance(getattr(cls, name), FunctionType) for name in ("__reduce__", "__reduce_ex__")
    ):
        return NOT_IMPLEMENTED
    reduction: Any = error.__reduce__()
    _, arguments, *state = reduction
    slots = object.__getstate__(error)
    slots = slots[1] if isinstance(slots, tuple) else {}
    attributes = {**(state[0] if state else {}), **slots}
    return _make_exception, (cls, arguments), attributes, None, None, _fill_exception


def _make_exception(cls: type, arguments: tuple[object, ...]) -> object:
    error = native_method(cls, "__new__")(cls, *arguments)
    with contextlib.suppress(TypeError):
        native_method(cls, "__init__")(error, *arguments)
    return error


def _fill_exception(error: BaseException, attributes: dict[str, object]) -> None:
    if isinstance(type(error).__setstate__, FunctionType):
        error.__setstate__(attributes)
        return
    for name, value in attributes.items():
        object.__setattr__(error, name, value)  # It may be a frozen dataclass.
