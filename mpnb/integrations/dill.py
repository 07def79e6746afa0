"""Supplies what dill's pickles lack in a worker: functions' globals, and the notebook's classes."""

from __future__ import annotations

from types import CodeType, FunctionType
from typing import Any

from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher
from mpnb.namespace import bytecode, scripts
from mpnb.serialize.dilled import note_dilled


def _locate(stock: Stock, definition: object, *args: object, **kwargs: object) -> object:
    """Note each function that dill saves, so that its globals are sent with the task."""
    if type(definition) is FunctionType:
        note_dilled(definition)
    return stock(definition, *args, **kwargs)


def _make_function(
    stock: Stock, compiled: CodeType, namespace: dict[str, object], *args: object, **kwargs: object
) -> object:
    """Make a function for dill. In a worker, first fetch the notebook's globals that it reads."""
    script = scripts.of_namespace(namespace) if host.in_worker else None
    if not (script or (host.in_worker and namespace is host.main_namespace)):
        return stock(compiled, namespace, *args, **kwargs)
    from mpnb.state.receiver import asking_builtins, receiver

    reads = bytecode.reads_of(compiled)
    prefix = script.prefix if script else ""
    for name in sorted(reads.names):
        receiver.make_present(prefix + name)
    if not reads.lookups and receiver.withheld.isdisjoint(prefix + n for n in reads.names):
        return stock(compiled, namespace, *args, **kwargs)
    # The function may need a name that is not here. It keeps the builtins that it is made with,
    # so it is made with ones that ask the notebook for a missing name.
    usual = namespace["__builtins__"]
    namespace["__builtins__"] = asking_builtins(prefix)
    try:
        return stock(compiled, namespace, *args, **kwargs)
    finally:
        namespace["__builtins__"] = usual


def _class_summary(attributes: Any) -> dict[str, object]:
    """Summarise a class's code and data, so that a class and its copy compare equal."""
    from mpnb.serialize import inspection
    from mpnb.serialize.classes import MADE_WITH_THE_CLASS

    found: dict[str, object] = {}
    for name, value in attributes.items():
        if name in MADE_WITH_THE_CLASS:
            continue
        function = value.__func__ if isinstance(value, classmethod | staticmethod) else value
        if type(function) is FunctionType:
            found[name] = function.__code__
        elif not (scripts.is_special(name) or hasattr(value, "__get__")):
            found[name] = inspection.fingerprint(value) or object()  # Which equals nothing.
    return found


def _make_type(stock: Stock, meta: type, *args: Any) -> Any:
    """Make a class for dill. In a worker, return the notebook's own class if this is a copy of it.

    dill gives a class no id, so the two are matched by name and contents.
    """
    if host.in_worker and len(args) == 3 and args[2].get("__module__") == "__main__":
        from mpnb.state.other_picklers import overlay
        from mpnb.state.receiver import receiver

        name, bases, attributes = args
        script = scripts.running()
        name = (script.prefix if script else "") + name
        receiver.make_present(name)
        cls = scripts.variables.get(name)
        is_alike = isinstance(cls, type) and (type(cls), cls.__bases__) == (meta, bases)
        if is_alike and _class_summary(vars(cls)) == _class_summary(attributes):
            overlay(cls, attributes)
            return cls
    return stock(meta, *args)


def patch() -> None:
    patcher.wrap("dill._dill", "_locate_function", _locate)
    patcher.wrap("dill._dill", "_create_function", _make_function)
    patcher.wrap("dill._dill", "_create_type", _make_type)
