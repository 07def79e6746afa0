"""Pickle functions, code and modules by value.

A function from the notebook takes no globals along. The receiver binds it to its own `__main__`,
and `mpnb.state` sends the globals that it reads. A definition is made empty and filled afterwards,
so that it may be part of a cycle. Its token (see `namespace.identity`) lets a receiver that already
has it use that one.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import linecache
import marshal
import sys
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from mpnb.base.host import host
from mpnb.namespace import bytecode, identity, scripts
from mpnb.namespace.scripts import variables
from mpnb.serialize import caches
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction

_FUNCTION_ATTRIBUTES = (
    "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__",
    "__type_params__",
)  # fmt: skip

# A definition's token, its name in the notebook, and whether it comes from the receiver's parent.
Heading = tuple[str | None, str, bool]

# The globals that the pickles now being unpacked will bind. `mpnb.state` fills and clears this.
expected_names: set[str] = set()
# In a worker, `mpnb.state` puts one function here. Given a new function's code and the prefix of
# its script, it returns the built-ins that the function is to have, or None for the usual ones.
builtins_for: list[Callable[[CodeType, str], object]] = []


def register(definition: object, token: str | None, name: str, from_parent: bool) -> None:
    """Record a definition that has just been made, and is still empty, under its token."""
    if token is None:
        return
    identity.adopt(definition, token)
    identity.unfilled.add(token)
    if host.in_worker and not from_parent:
        identity.unknown_to_parent.add(token)
    # An instance's `__setstate__` may need the name before we are done.
    if name in expected_names and name not in variables:
        variables[name] = definition


def wants_filling(token: str | None) -> bool:
    """Whether the definition is still empty. If so, the caller must now fill it.

    A definition that this process already had is never overwritten by a copy of it.
    """
    if token is not None and token not in identity.unfilled:
        return False
    identity.unfilled.discard(token or "")
    return True


def heading(pickler: BasePickler, definition: object, token: str | None) -> Heading:
    """Return the arguments of `register` that follow the definition itself."""
    name = identity.name_of(definition) if token else ""
    return token, name, pickler.downward


def annotations_of(owner: object) -> dict[str, object]:
    try:
        return dict(owner.__annotations__)
    except Exception:  # From Python 3.14 they are evaluated late, and may name what is not there.
        annotationlib = importlib.import_module("annotationlib")
        return dict(annotationlib.get_annotations(owner, format=annotationlib.Format.STRING))


class OtherNamespace:
    """A stand-in for the globals of code that is in neither the notebook nor an importable module.

    It arrives as a new, nearly empty module.
    """

    def __init__(self, namespace: dict[str, object]) -> None:
        self.namespace = namespace

    def __reduce__(self) -> Reduction:
        basics = {k: self.namespace[k] for k in ("__name__", "__file__") if k in self.namespace}
        return _make_module, (basics,)


def _make_module(basics: dict[str, object]) -> ModuleType:
    module = ModuleType("")
    vars(module).update(basics, __builtins__=builtins.__dict__)
    return module


def _other_namespace(pickler: BasePickler, namespace: dict[str, object]) -> object:
    return pickler.once(namespace, lambda: OtherNamespace(namespace))


def _receiver_has_script(pickler: BasePickler, script: scripts.Script) -> bool:
    """Whether the receiver has the script's globals, or can get them. A worker cannot be asked."""
    return pickler.downward or script.known_to_parent or not host.in_worker


def notebook_module() -> object:
    """Return the notebook's namespace as a module. While a script runs, this is not `__main__`."""
    main = sys.modules["__main__"]
    return main if vars(main) is host.main_namespace else scripts.View(host.main_namespace)


def reduce_module(pickler: BasePickler, module: ModuleType) -> tuple[object, ...]:
    """Reduce a module to an import if the receiver can find it, or else to a copy."""
    name, namespace = module.__name__, vars(module)
    if namespace is host.main_namespace:
        return notebook_module, ()
    listed = sys.modules.get(name) is module
    if listed and identity.is_importable_module(name):
        pickler.note_module(name)
        # Only the module of a `%%spawn_safe` cell has this (see `spawn_safe.replay.NotebookView`).
        # It lists the notebook's globals that the module serves as attributes, which must be sent.
        pickler.reads.names.update(namespace.get("__notebook_names__", ()))
        return importlib.import_module, (name,)
    for alias, other in list(sys.modules.items()):
        if other is module and identity.is_importable_module(alias):
            return importlib.import_module, (alias,)
    if (script := scripts.of_module(module)) and _receiver_has_script(pickler, script):
        pickler.reads.names |= script.names()
        return scripts.module_for, tuple(script.heading)
    left_out = ("__builtins__", "__loader__", "__spec__")
    state = {key: value for key, value in namespace.items() if key not in left_out}
    empty_module = _other_namespace(pickler, namespace)
    return _same, (empty_module,), (state, listed), None, None, _fill_module


def _same(value: object) -> object:
    return value


def _fill_module(module: ModuleType, packed: tuple[dict[str, object], bool]) -> None:
    state, listed = packed
    vars(module).update(state)
    if listed:
        sys.modules.setdefault(module.__name__, module)


# The file name and the bytes of each code object that has been sent, for as long as it lives.
_marshalled: weakref.WeakKeyDictionary[CodeType, tuple[str, bytes]] = weakref.WeakKeyDictionary()


def reduce_code(pickler: BasePickler, compiled: CodeType) -> tuple[object, ...]:
    """Reduce a code object to its marshalled bytes and, on some routes, its cell's source."""
    filename, data = _marshalled.get(compiled, ("", b""))
    if filename != compiled.co_filename:  # Code from two cells can be equal.
        filename, data = compiled.co_filename, marshal.dumps(compiled)
        _marshalled[compiled] = filename, data
    source = pickler.once(filename, lambda: bytecode.source_of(filename))
    # A message does not repeat the cell's text for each task: the worker asks for it once.
    enclosed = pickler.is_state or (host.in_worker and not pickler.downward)
    return _make_code, (data, source if enclosed else None, source is not None)


_load_code = functools.lru_cache(maxsize=256)(marshal.loads)


def _make_code(data: bytes, source: bytecode.Source | None, has_source: bool) -> CodeType:
    compiled: CodeType = _load_code(data)
    if has_source and compiled.co_filename not in linecache.cache:
        if source is None and host.ask:
            source = host.ask(bytecode.FetchSource(compiled.co_filename))
        bytecode.adopt_source(source)
    return compiled


def reduce_cell(_pickler: BasePickler, cell: CellType) -> tuple[object, ...]:
    """Reduce one cell of a closure."""
    try:
        return _make_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:  # The cell is empty.
        return _make_cell, ()


def _make_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[object]) -> None:
    cell.cell_contents = contents[0]


def reduce_function(
    pickler: BasePickler, function: FunctionType, token: str | None
) -> tuple[object, ...]:
    """Reduce a function by value, with a `home` that says which globals it has in the receiver.

    The home is None for the notebook's namespace, a name for an importable module, a script, or an
    `OtherNamespace`. Only in the last case do copies of its globals go with it.
    """
    namespace, reads = function.__globals__, bytecode.reads_of(function.__code__)
    module_name = namespace.get("__name__")
    attributes = {n: getattr(function, n) for n in _FUNCTION_ATTRIBUTES if hasattr(function, n)}
    attributes["__annotations__"] = annotations_of(function)
    own_globals: dict[str, object] = {}
    home: object = None
    if namespace is host.main_namespace:
        pickler.note_function(function, reads)
        pickler.reads.add_text(tuple(attributes["__annotations__"].values()))
    elif (
        identity.is_importable_module(module_name)
        and getattr(sys.modules[namespace["__name__"]], "__dict__", None) is namespace
        and not any((module_name, name) in pickler.withheld for name in reads.names)
    ):
        home = module_name
        pickler.note_module(namespace["__name__"])
    elif (script := scripts.of_function(function)) and _receiver_has_script(pickler, script):
        home = script
        reads = bytecode.Reads()
        reads.add(bytecode.reads_of(function.__code__))
        reads.add_text(tuple(attributes["__annotations__"].values()))
        pickler.note_function(function, reads.in_script(script))
    else:
        home = _other_namespace(pickler, namespace)
        own_globals = {name: namespace[name] for name in reads.names if name in namespace}
    attributes = pickler.copyable_parts(function, token, attributes)
    closure = function.__closure__
    arguments = heading(pickler, function, token), function.__code__, home, closure
    state = token, attributes, function.__dict__, own_globals, closure
    return _make_function, arguments, state, None, None, _fill_function


def _make_function(
    head: Heading, compiled: CodeType, home: object, closure: tuple[CellType, ...] | None
) -> object:
    if (known := identity.find(head[0])) is not None:
        return known
    if isinstance(home, str):
        home = importlib.import_module(home)
    namespace = host.main_namespace if home is None else vars(home)
    # A function takes its built-ins from its globals, once, when it is made.
    usual = namespace.get("__builtins__", builtins)
    script = None if home is None else scripts.of_namespace(namespace)
    prefix = script.prefix if script else ""
    chosen = None
    if builtins_for and (home is None or script):
        chosen = builtins_for[0](compiled, prefix)
    namespace["__builtins__"] = chosen or usual
    function = FunctionType(compiled, namespace, None, None, closure)
    namespace["__builtins__"] = usual
    register(function, *head)
    return function


class Kept:
    """Marks a default argument that cannot be copied, so that the worker keeps the one it made."""


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    token, attributes, own_attributes, own_globals, closure = state
    if not wants_filling(token):
        return
    # A function fresh from `_make_function` has no defaults, but one that this worker made by
    # running a `%%spawn_safe` cell may have. It keeps its own wherever the sender has put `Kept`
    # (see `spawn_safe.cell_modules.without_uncopyable`).
    if own_defaults := function.__defaults__:
        pairs = zip(attributes["__defaults__"] or (), own_defaults, strict=False)
        defaults = tuple(old if new is Kept else new for new, old in pairs)
        attributes["__defaults__"] = defaults or None
    for name, old in (function.__kwdefaults__ or {}).items():
        if (attributes["__kwdefaults__"] or {}).get(name) is Kept:
            attributes["__kwdefaults__"][name] = old
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(own_attributes)
    function.__globals__.update(own_globals)
    for cell, sent_cell in zip(function.__closure__ or (), closure or (), strict=False):
        with contextlib.suppress(ValueError):
            cell.cell_contents = sent_cell.cell_contents


def reduce_cached_function(
    pickler: BasePickler, cached: Any, token: str | None
) -> tuple[object, ...]:
    """Reduce an `lru_cache`. A global takes along those of its entries that can be pickled."""
    arguments = heading(pickler, cached, token), cached.__wrapped__, cached.cache_parameters()
    entries = caches.entries_of(cached) if pickler.is_state else []
    if entries and not pickler.can_cross(entries, cached):
        entries = [entry for entry in entries if pickler.can_cross(entry, cached)]
    return _make_cached, arguments, (token, vars(cached), entries), None, None, _fill_cached


def _make_cached(
    head: Heading, function: Callable[..., object], parameters: dict[str, Any]
) -> object:
    if (known := identity.find(head[0])) is not None:
        return known
    cached = functools.lru_cache(**parameters)(function)
    register(cached, *head)
    return cached


def _fill_cached(
    cached: object, state: tuple[str | None, dict[str, object], list[caches.Entry]]
) -> None:
    token, attributes, entries = state
    if wants_filling(token):
        vars(cached).update(attributes)
        caches.fill(cached, entries)
