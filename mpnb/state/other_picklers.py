"""Code that a library pickles itself, with dill or cloudpickle.

Their bytes may be meant for a file, so they never mention mpnb. What they lack is supplied where
they are loaded: dill's functions get their globals, and a class of the notebook's is itself again.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import weakref
from types import FunctionType
from typing import Any

from mpnb.base.errors import TransferError
from mpnb.base.host import host
from mpnb.base.patching import Patcher
from mpnb.namespace import bytecode, identity, scripts, serials
from mpnb.serialize import definitions, inspection
from mpnb.serialize.classes import MADE_WITH_THE_CLASS, native
from mpnb.serialize.dilled import note_dilled
from mpnb.state.receiver import asking_builtins, receiver

_TRACKER_ID = re.compile(r"([0-9a-f]{10}\.\d+)/(\d+)")  # A token, and the process that pickled it.

_recognised: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_overlaid: list[tuple[type, str, Any]] = []


def _overlay(cls: type, attributes: dict[str, Any]) -> None:
    """The pickle's methods share globals with its functions, so they serve for this task."""
    for name, value in attributes.items():
        old = vars(cls).get(name, serials.MISSING)
        is_layout = getattr(old, "__objclass__", None) is cls or name == "_fields_"
        if name not in MADE_WITH_THE_CLASS and not is_layout:
            if not any(c is cls and n == name for c, n, _ in _overlaid):
                _overlaid.append((cls, name, old))
            native(type(cls), "__setattr__")(cls, name, value)


def after_task() -> None:
    while _overlaid:
        cls, name, old = _overlaid.pop()
        if old is not serials.MISSING:
            native(type(cls), "__setattr__")(cls, name, old)
        elif name in vars(cls):
            native(type(cls), "__delattr__")(cls, name)


# cloudpickle tells classes apart by an id, which may be any string.


def _tracker_id(stock: Any, cls: type) -> Any:
    tracked = stock.__globals__["_DYNAMIC_CLASS_TRACKER_BY_CLASS"]
    is_ours = isinstance(cls, type) and (cls.__module__ == "__main__" or identity.known_token(cls))
    if is_ours and (cls not in tracked or _TRACKER_ID.fullmatch(tracked[cls])):
        tracked[cls] = tracker_id = f"{identity.token_of(cls)}/{os.getpid()}"
        stock.__globals__["_DYNAMIC_CLASS_TRACKER_BY_ID"][tracker_id] = cls
    return stock(cls)


def _make_skeleton(stock: Any, *args: Any) -> Any:
    match = _TRACKER_ID.fullmatch(args[-2] or "")
    if match and int(match[2]) != os.getpid():
        cls = identity.find(match[1])
        if cls is None and host.in_worker:
            with contextlib.suppress(TransferError):
                cls = receiver.definition(match[1])
        if cls is not None:
            _recognised[id(cls)] = cls
            return cls
    return stock(*args)


def _set_class_state(stock: Any, cls: type, state: Any) -> Any:
    if _recognised.pop(id(cls), None) is None:
        return stock(cls, state)
    if host.in_worker:  # A worker's changes to a class stay in that worker.
        _overlay(cls, state[0])
    return cls


# dill refers to the namespace of `__main__`, and copies its classes.


def dills_main() -> Any:
    """For a new worker. dill keeps the `__main__` of its import, which may be a script's."""
    if (main := getattr(sys.modules.get("dill._dill"), "_main_module", None)) is None:
        return None
    script = scripts.of_module(main)
    return script.heading if script else ()


def set_dills_main(heading: Any, dill: Any) -> None:
    dill._main_module = scripts.module_for(*heading) if heading else definitions.notebook_module()


def _locate(stock: Any, definition: Any, *args: Any, **kwargs: Any) -> Any:
    """dill calls it for each function that it saves."""
    if type(definition) is FunctionType:
        note_dilled(definition)
    return stock(definition, *args, **kwargs)


def _make_function(stock: Any, compiled: Any, namespace: Any, *args: Any, **kwargs: Any) -> Any:
    script = scripts.of_namespace(namespace) if host.in_worker else None
    if not (script or (host.in_worker and namespace is host.main_namespace)):
        return stock(compiled, namespace, *args, **kwargs)
    reads, prefix = bytecode.reads_of(compiled), script.prefix if script else ""
    for name in sorted(reads.names):
        receiver.make_present(prefix + name)
    if not reads.lookups and receiver.withheld.isdisjoint(prefix + n for n in reads.names):
        return stock(compiled, namespace, *args, **kwargs)
    usual, namespace["__builtins__"] = namespace["__builtins__"], asking_builtins(prefix)
    try:
        return stock(compiled, namespace, *args, **kwargs)
    finally:
        namespace["__builtins__"] = usual


def _essence(attributes: Any) -> dict[str, Any]:
    """The code and the data of a class. A copy has the same."""
    found: dict[str, Any] = {}
    for name, value in attributes.items():
        if name in MADE_WITH_THE_CLASS:
            continue
        function = value.__func__ if isinstance(value, classmethod | staticmethod) else value
        if type(function) is FunctionType:
            found[name] = function.__code__
        elif not (scripts.is_special(name) or hasattr(value, "__get__")):
            found[name] = inspection.fingerprint(value) or object()
    return found


def _make_type(stock: Any, meta: type, *args: Any) -> Any:
    """dill gives a class no id, so it is the notebook's if it has the same name and contents."""
    if host.in_worker and len(args) == 3 and args[2].get("__module__") == "__main__":
        name, bases, attributes = args
        script = scripts.running()
        name = (script.prefix if script else "") + name
        receiver.make_present(name)
        cls = scripts.variables.get(name)
        is_alike = isinstance(cls, type) and (type(cls), cls.__bases__) == (meta, bases)
        if is_alike and _essence(vars(cls)) == _essence(attributes):
            _overlay(cls, attributes)
            return cls
    return stock(meta, *args)


def patch(patcher: Patcher) -> None:
    for name, replacement in {
        "_get_or_create_tracker_id": _tracker_id,
        "_make_skeleton_class": _make_skeleton,
        "_make_skeleton_enum": _make_skeleton,
        "_class_setstate": _set_class_state,
    }.items():
        patcher.wrap("cloudpickle.cloudpickle", name, replacement)
    patcher.wrap("dill._dill", "_locate_function", _locate)
    patcher.wrap("dill._dill", "_create_function", _make_function)
    patcher.wrap("dill._dill", "_create_type", _make_type)
