"""Gives tokens to classes and functions, which keep each the same one in every process.

Pickle finds a *definition* (a class or a function) by its name, but a notebook's cannot be
imported, and running a cell again gives its name to a new one. So a definition gets a unique token
when it is first sent, and each process maps that token to its own version. An instance that comes
back from a worker is then of the notebook's very class.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from mpnb.base.host import host
from mpnb.namespace import scripts
from mpnb.namespace.scripts import variables

CachedFunction: type = type(functools.cache(len))

# `vars` would make a `LazyLoader`'s module import itself.
module_dict: Callable[[Any], dict[str, Any]] = vars(ModuleType)["__dict__"].__get__
class_dict: Callable[[type], Any] = vars(type)["__dict__"].__get__

_IMMUTABLE, _FROM_A_STATEMENT = 1 << 8, 1 << 9 | 1 << 10  # On the heap, and fit to be a base.
_C_METHODS = type(str.join), type(str.__add__)

# An entry in these two tables goes when its definition is freed.
_by_token: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
_tokens: dict[int, tuple[str, object]] = {}  # By id: a metaclass may redefine equality.
_counter = itertools.count()
_prefix = os.urandom(5).hex()  # Of the tokens that this process makes.

unfilled: set[str] = set()  # Made, but still waiting for the sender's attributes.
unknown_to_parent: set[str] = set()  # The process that started this one has never seen these.
forked = False  # If so, a definition with no token is one that the parent has as well.


def before_fork() -> None:
    """Give tokens to the notebook's classes that its variables hold, or hold instances of.

    A class that cannot be found by its name needs its token now, for both sides to have it.
    """
    values = list(variables.copy().values())
    classes = {id(cls): cls for value in values for cls in (value, type(value))}
    for cls in classes.values():
        if issubclass(type(cls), type) and cls.__module__ == "__main__":
            token_of(cls)


def after_fork() -> None:
    """In a forked child: make tokens of its own from now on. The parent knows all the others."""
    global _prefix, forked
    _prefix, forked = os.urandom(5).hex(), True
    unknown_to_parent.clear()
    scripts.after_fork()


def find(token: str | None) -> Any:
    return _by_token.get(token) if token else None


def known_token(definition: object) -> str | None:
    return _tokens.get(id(definition), (None,))[0]


def adopt(definition: object, token: str) -> None:
    """Make this definition the one that a token stands for in this process."""
    key, tokens = id(definition), _tokens
    _by_token[token] = definition
    if key not in tokens:
        tokens[key] = token, weakref.ref(definition, lambda _: tokens.pop(key, None))


def token_of(definition: object) -> str:
    """Return a definition's token, giving it one if it has none."""
    if token := known_token(definition):
        return token
    token = f"{_prefix}.{next(_counter)}"
    adopt(definition, token)
    if host.in_worker:
        unknown_to_parent.add(token)
    return token


def is_native(cls: type) -> bool:
    """Whether a class was made by C code, and not by a `class` statement."""
    return cls.__flags__ & (_FROM_A_STATEMENT | _IMMUTABLE) != _FROM_A_STATEMENT


def native_method(kind: type, method: str) -> Any:
    """Return the nearest version of a method in the class's MRO that is not written in Python."""
    for base in kind.__mro__:
        found = vars(base).get(method)
        if found and not isinstance(getattr(found, "__func__", found), FunctionType):
            return getattr(base, method)
    raise AttributeError(method)


def keeps_state_in_c(cls: type) -> bool:
    """Whether a class itself, and not through a base, keeps its instances' state in C.

    C code can also make a class that has a statement's flags, so its methods are looked at too.
    """
    own = class_dict(cls)
    if own.get("__module__") == "typing":  # `Generic` keeps none.
        return False
    return (
        is_native(cls)
        or type(own.get("__new__")) is BuiltinFunctionType
        or any(type(v) in _C_METHODS and v.__objclass__ is cls for v in list(own.values()))
    )


def is_definition(value: object) -> bool:
    """Whether a value is a class, a Python function, or a function that `functools` caches."""
    kind = type(value)
    return kind is FunctionType or kind is CachedFunction or issubclass(kind, type)


def look_up(namespace: Any, qualname: str) -> object:
    """Follow a dotted name from a namespace. Returns None if it leads nowhere."""
    first, *rest = qualname.split(".")
    value = namespace.get(first)
    for name in rest:
        value = getattr(value, name, None)
    return value


def name_of(definition: object) -> str:
    """Return the name under which the notebook or a script has a definition, or else "".

    Only its own qualified name counts, as pickle needs. A script's name has the script's prefix.
    """
    name = getattr(definition, "__qualname__", "")
    if definition is host.main_namespace.get(name):
        return name
    if "<" in name:
        return ""
    if "." in name and definition is look_up(host.main_namespace, name):
        return name
    if type(definition) is FunctionType:
        scripts.of_function(definition)  # Which registers its script.
    homes = (script for script in scripts.known() if definition is look_up(script.namespace, name))
    return next((script.prefix + name for script in homes), "")


def is_named(definition: object) -> bool:
    return bool(name_of(definition))


def is_importable_module(name: object) -> bool:
    """Whether a module is loaded, and its package came from an import that others can repeat."""
    if not isinstance(name, str) or name in ("__main__", "__mp_main__") or name not in sys.modules:
        return False
    top = sys.modules.get(name.partition(".")[0])
    if not issubclass(type(top), ModuleType):
        return top is not None
    spec = module_dict(top).get("__spec__")
    return bool(module_dict(top).get("__file__") or (spec and (spec.origin or spec.loader)))


def is_importable(definition: object) -> bool:
    """Whether another process gets the same definition by importing it."""
    # `functools.wraps` can make a cell's function claim to be a library's.
    if type(definition) is FunctionType and definition.__globals__ is host.main_namespace:
        return False
    module = getattr(definition, "__module__", None)
    if not is_importable_module(module):
        return False
    value = sys.modules[module]  # type: ignore[index]
    for name in getattr(definition, "__qualname__", "?").split("."):
        value = getattr(value, name, None)  # type: ignore[assignment]
    return value is definition
