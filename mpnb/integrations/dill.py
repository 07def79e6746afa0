"""A function in dill's bytes gets its globals, and a notebook's class is itself again."""

from __future__ import annotations

from types import CodeType, FunctionType
from typing import Any

from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher
from mpnb.namespace import bytecode, scripts
from mpnb.serialize import inspection
from mpnb.serialize.classes import MADE_WITH_THE_CLASS
from mpnb.serialize.dilled import note_dilled
from mpnb.state.other_picklers import overlay
from mpnb.state.receiver import asking_builtins, receiver


def _locate(stock: Stock, definition: object, *args: Any, **kwargs: Any) -> Any:
    """dill calls it for each function that it saves."""
    if type(definition) is FunctionType:
        note_dilled(definition)
    return stock(definition, *args, **kwargs)


def _make_function(
    stock: Stock, compiled: CodeType, namespace: dict[str, object], *args: Any, **kwargs: Any
) -> Any:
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


def _essence(attributes: Any) -> dict[str, object]:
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


def _make_type(stock: Stock, meta: type, *args: Any) -> Any:
    """dill gives a class no id, so it is the notebook's if it has the same name and contents."""
    if host.in_worker and len(args) == 3 and args[2].get("__module__") == "__main__":
        name, bases, attributes = args
        script = scripts.running()
        name = (script.prefix if script else "") + name
        receiver.make_present(name)
        cls = scripts.variables.get(name)
        is_alike = isinstance(cls, type) and (type(cls), cls.__bases__) == (meta, bases)
        if is_alike and _essence(vars(cls)) == _essence(attributes):
            overlay(cls, attributes)
            return cls
    return stock(meta, *args)


def patch() -> None:
    patcher.wrap("dill._dill", "_locate_function", _locate)
    patcher.wrap("dill._dill", "_create_function", _make_function)
    patcher.wrap("dill._dill", "_create_type", _make_type)
