"""Pickle classes by value.

A class is made without running its metaclass or any `__init_subclass__`, and is then given the
sender's attributes. Those already hold what the hooks did; to run the hooks again, on an empty
class, would register it twice or raise.
"""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from mpnb.base.patching import patcher
from mpnb.namespace import identity
from mpnb.namespace.identity import native_method
from mpnb.serialize import definitions
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Call

MADE_WITH_THE_CLASS = {
    "__dict__", "__weakref__", "__slots__", "__slotnames__", "_abc_impl",
    "__annotate_func__", "__annotate__", "__annotations_cache__", "__classdictcell__",
}  # fmt: skip


def _is_layout(cls: type, value: object) -> bool:
    """Whether an attribute is the descriptor of a slot or a ctypes field, which is made anew."""
    if type(value) in (MemberDescriptorType, GetSetDescriptorType):
        return value.__objclass__ is cls  # type: ignore[attr-defined]
    return type(value).__name__ == "CField"


def reduce_class(pickler: BasePickler, cls: type, token: str) -> tuple[object, ...]:
    if issubclass(cls, ctypes.Array) and cls._type_ * cls._length_ is cls:  # type: ignore[operator]
        return operator.mul, (cls._type_, cls._length_)
    if issubclass(cls, ctypes._Pointer):
        return ctypes.POINTER, (cls._type_,)
    own = vars(cls)
    body: dict[str, object] = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    if "__slots__" in own:
        slots = own["__slots__"]
        body["__slots__"] = slots if isinstance(slots, str | tuple | list | dict) else tuple(slots)
    if isinstance(own.get("__dict__"), property):
        body["__dict__"] = own["__dict__"]
    attributes = {
        name: value
        for name, value in own.items()
        if name not in MADE_WITH_THE_CLASS and name not in body and not _is_layout(cls, value)
    }
    if "get_ipython" in (own.get("__pydantic_parent_namespace__") or ()):
        attributes["__pydantic_parent_namespace__"] = None  # It has captured every global.
    if own.get("__annotate_func__") or own.get("__annotate__"):
        attributes["__annotations__"] = definitions.annotations_of(cls)
    if isinstance(annotations := attributes.get("__annotations__"), dict):
        pickler.reads.add_text(tuple(annotations.values()))
    virtual_subclasses = []
    if "_abc_impl" in own:
        virtual_subclasses = [ref() for ref in abc._get_dump(cls)[0]]  # type: ignore[attr-defined]
    pickler.note_class(cls)
    head = definitions.heading(pickler, cls, token)
    state = token, pickler.copyable_parts(cls, token, attributes), virtual_subclasses
    # Some built-in metaclasses cannot be imported, but a base brings its own.
    meta = next((Call(type, base) for base in cls.__bases__ if type(base) is type(cls)), type(cls))
    arguments = head, meta, cls.__name__, cls.__bases__, body
    return _make_class, arguments, state, None, None, _fill_class


_making = threading.RLock()


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """Switch off the bases' `__init_subclass__` for one block, on this thread only."""
    thread = threading.get_ident()
    hooks = {
        owner: hook
        for base in bases
        for owner in base.__mro__[:-1]
        if (hook := vars(owner).get("__init_subclass__"))
    }

    def muted(hook: Callable[..., object]) -> Any:
        def init_subclass(cls: type, /, **keywords: object) -> None:
            if threading.get_ident() != thread:
                hook.__get__(None, cls)(**keywords)

        return classmethod(init_subclass)

    def put(owner: type, hook: Callable[..., object]) -> None:
        with contextlib.suppress(TypeError):  # An immutable type, whose hook is harmless.
            native_method(type(owner), "__setattr__")(owner, "__init_subclass__", hook)

    with patcher.temporary() as patches:
        for owner, hook in hooks.items():
            put(owner, muted(hook))
            patches.record(
                f"{owner.__name__}.__init_subclass__", functools.partial(put, owner, hook)
            )
        yield


def _make_class(
    head: tuple[str, str, bool],  # A `definitions.Heading`, whose token a class always has.
    meta: type,
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
) -> object:
    """Return the class that this process has for the token, or make an empty one."""
    token = head[0]
    with _making:
        if (known := identity.find(token)) is not None:
            return known
        if identity.forked and body["__module__"] != "__main__":
            # A class of a module made at run time, which this process inherited with the module.
            known = getattr(sys.modules.get(body["__module__"]), body["__qualname__"], None)
            if isinstance(known, type) and not identity.is_importable(known):
                identity.adopt(known, token)
                return known
        with _without_subclass_hooks(bases):
            cls = native_method(meta, "__new__")(meta, name, bases, dict(body))
        native_method(meta, "__init__")(cls, name, bases, dict(body))
        if isinstance(cls, abc.ABCMeta):
            abc._abc_init(cls)  # type: ignore[attr-defined]
        definitions.register(cls, *head)
        return cls


def _fill_class(cls: Any, state: tuple[str, dict[str, Any], list[Any]]) -> None:
    """Give a new class the sender's attributes and virtual subclasses."""
    token, attributes, virtual_subclasses = state
    if not definitions.wants_filling(token):
        return
    set_attribute = native_method(type(cls), "__setattr__")
    for name, value in attributes.items():
        # A ctypes structure takes its `_fields_` once, and may have them from a `%%spawn_safe` run.
        if name != "_fields_" or name not in vars(cls):
            set_attribute(cls, name, value)
    for subclass in filter(None, virtual_subclasses):
        abc.ABCMeta.register(cls, subclass)
