"""What a package's own code does with a name, read from its bytecode.

Comparing shows that a slot has changed. This tells a setting from a flag: whether the package ever
assigns the name itself, and whether a public function stores its argument there.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.namespace import identity
from mpnb.serialize import paths
from mpnb.serialize.pickler import can_cross
from mpnb.state.modules import accessors, baseline, exclusions, native_state, walk
from mpnb.state.modules.accessors import class_dict, module_dict

_ASSIGNING = {
    f"{verb}_{what}" for verb in ("STORE", "DELETE") for what in ("GLOBAL", "ATTR", "DEREF")
}
_ENDS_A_STATEMENT = ("STORE_", "DELETE_", "POP_", "RETURN_")
_EDITING_METHODS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end", "pop",
    "popitem", "remove", "set", "setdefault", "sort", "update",
})  # fmt: skip
_HOOKS_FOR_SETTING = {"__setitem__", "__setattr__", "__delitem__"}
# What makes something outside the module, that a copy of its flag would not make.
_STARTERS = frozenset({"Thread", "Timer", "Popen", "start_new_thread", "QueueListener", "atexit"})
_VARYING = frozenset({
    "time", "now", "today", "monotonic", "perf_counter", "random", "urandom", "uuid1", "uuid4",
    "getpid", "id", "hash", "set", "frozenset", "mkdtemp", "mkstemp", "argv", "modules", "stdout",
})  # fmt: skip
_VARIADIC = 0x04 | 0x08


class Function(NamedTuple):
    code: CodeType
    namespace: dict[str, Any]


class Study(NamedTuple):
    assigns: set[str]
    edits: set[str]  # Names in statements that change a container.
    stores_locals_in: set[str]  # Those of both whose statements use a local variable.
    returns_no_result: bool  # Nothing, or one of its variables, as a decorator does.


@functools.lru_cache(maxsize=4096)
def study(code: CodeType) -> Study:
    assigns, edits, stores_locals_in = set[str](), set[str](), set[str]()
    names, uses_local, returns_no_result, last = set[str](), False, True, None
    for step in dis.get_instructions(code):
        operation, written = step.opname, set()
        if "LOAD_FAST" in operation or operation in ("LOAD_DEREF", "LOAD_CLOSURE"):
            variables = set(step.argval) if type(step.argval) is tuple else {step.argval}
            uses_local |= bool(variables - {"self", "cls"})
            names |= variables if operation == "LOAD_DEREF" else set()
        elif operation in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            names.add(step.argval)
        elif operation in _ASSIGNING:
            assigns |= (written := {step.argval})
        elif operation.startswith("RETURN_") or operation == "YIELD_VALUE":
            source = step if operation == "RETURN_CONST" else last or step
            is_none = "CONST" in source.opname and source.argval is None
            returns_no_result &= is_none or (
                "LOAD_FAST" in source.opname
                and source.argval in code.co_varnames[: code.co_argcount]
            )
        if operation.startswith(_ENDS_A_STATEMENT):
            if operation.endswith(("_SUBSCR", "_SLICE")) or names & _EDITING_METHODS:
                edits |= names
                written |= names
            stores_locals_in |= written if uses_local else set()
            if "JUMP" not in operation and "LOAD" not in operation:
                names, uses_local = set(), False
        last = step
    return Study(assigns, edits, stores_locals_in, returns_no_result)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_nested(constant)


def _functions_among(values: Iterable[Any], package: str) -> Iterator[FunctionType]:
    waiting, seen = list(values), set()
    for value in waiting:
        kind = type(value)
        if kind in (classmethod, staticmethod):
            waiting.append(value.__func__)
        elif kind is property:
            waiting += value.fget, value.fset, value.fdel
        elif identity.is_definition(value) and id(value) not in seen:
            seen.add(id(value))
            if issubclass(kind, type):
                is_its = exclusions.home_of_class(value) == package
                waiting += list(class_dict(value).values()) if is_its else ()
                continue
            waiting.append(vars(value).get("__wrapped__"))
            if kind is FunctionType and exclusions.home_of(value) == package:
                yield value


@functools.lru_cache(maxsize=8192)
def _functions_of(name: str, _version: int) -> tuple[Function, ...]:
    package = baseline.packages[exclusions.package_of(name)]
    module = package.modules[name][0]
    variables: Any = baseline.original(module, accessors.VARIABLES) or {}
    is_its = (
        v for v in variables.values() if not issubclass(type(v), type) or _is_at_home(v, name)
    )
    found = _functions_among(is_its, package.name)
    return tuple(Function(code, f.__globals__) for f in found for code in _with_nested(f.__code__))


def _is_at_home(cls: type, module: str) -> bool:
    """A class that many modules import is read once, unless it claims to be its package's."""
    home = class_dict(cls).get("__module__")
    return home == module or type(home) is not str or module.startswith(f"{home}.")


def functions_of(module: str) -> tuple[Function, ...]:
    package = baseline.packages.get(exclusions.package_of(module))
    return _functions_of(module, package.version) if package and module in package.modules else ()


def _mentioning(name: str, functions: Iterable[Function]) -> Iterator[Function]:
    return (f for f in functions if name in f.code.co_names or name in f.code.co_freevars)


def near(owners: list[Any]) -> list[Function]:
    """The functions of the modules that hold these objects, or that define their classes."""
    classes = [o if issubclass(type(o), type) else type(o) for o in owners]
    homes = (
        class_dict(base).get("__module__") for cls in classes for base in accessors.bases_of(cls)
    )
    modules = dict.fromkeys([baseline.module_of(owners[0]), *homes])
    return [function for name in modules if type(name) is str for function in functions_of(name)]


def _everywhere(package: baseline.Package) -> Iterator[Function]:
    return (function for module in list(package.modules) for function in functions_of(module))


def _may_write(function: Function, name: str, *, in_place: bool) -> bool:
    if not in_place:
        return name in study(function.code).assigns
    return bool(study(function.code).edits)  # Perhaps through a local variable.


def is_written(
    name: str, package: baseline.Package, nearby: list[Function], *, in_place: bool
) -> bool:
    """Whether any function of the package assigns this name or, `in_place`, edits what it holds."""
    if any(name in function.code.co_consts for function in nearby):  # As for `setattr`.
        return True
    return any(
        _may_write(function, name, in_place=in_place)
        for functions in (nearby, _everywhere(package))
        for function in _mentioning(name, functions)
    )


def _is_public(code: CodeType) -> bool:
    name = code.co_qualname.partition(".<locals>")[0].rpartition(".")[2]
    return not name.startswith("_") or name in _HOOKS_FOR_SETTING


def _takes_arguments(code: CodeType) -> bool:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return bool(set(names) - {"self", "cls"} or code.co_flags & _VARIADIC)


def _public_setter(function: Function, package: baseline.Package, depth: int) -> Function | None:
    """Itself, or one that calls it."""
    code = function.code
    if not (_takes_arguments(code) and study(code).returns_no_result):
        return None
    if _is_public(code):
        return function
    state = package.version, len(package.modules)
    return _setter_calling(code.co_name, package, state, depth) if depth else None


@functools.lru_cache(4096)
def _setter_calling(
    name: str, package: baseline.Package, _state: object, depth: int
) -> Function | None:
    callers = _mentioning(name, _everywhere(package))
    return next(filter(None, (_public_setter(f, package, depth - 1) for f in callers)), None)


def setters_of(name: str, package: baseline.Package, nearby: list[Function]) -> list[Function]:
    """The public functions that store their arguments there, directly or through a helper."""
    storing = (f for f in _mentioning(name, nearby) if name in study(f.code).stores_locals_in)
    return [setter for function in storing if (setter := _public_setter(function, package, 2))]


def is_returned_by_a_getter(name: str, module: str) -> bool:
    """Whether a public function does nothing but give this variable out."""
    codes = (function.code for function in functions_of(module))
    return any(c.co_names == (name,) and _is_public(c) and not study(c).assigns for c in codes)


def is_set_by_a_command(name: str, nearby: list[Function]) -> bool:
    """Whether a public function that is called only for its effect assigns it."""
    return any(
        _is_public(code) and name in study(code).assigns and study(code).returns_no_result
        for code, _ in _mentioning(name, nearby)
    )


def _is_handle(value: Any) -> bool:
    """Whether it leads to state in C: a connection, a file, or a native library."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        name = exclusions.package_of(module_dict(value).get("__name__"))
        return walk.is_extension(value) and name not in sys.stdlib_module_names
    if exclusions.home_of_class(kind) in ("ctypes", "sqlite3", "_io", "socket"):
        return True
    if kind is BuiltinFunctionType or identity.is_definition(value) or type(value) in paths.ATOMS:
        return False
    is_known = accessors.shows_all_its_state(kind) or native_state.is_data_type(kind)
    return not (is_known or callable(value) or can_cross(value))


def uses_a_handle(function: Function, nearby: list[Function], depth: int = 2) -> bool:
    """Itself, or through the functions beside it that it calls."""
    code, namespace = function
    names = set(code.co_names)
    imported: Any = baseline.original(
        sys.modules.get(namespace.get("__name__", "")), accessors.VARIABLES
    )
    values = [baseline.strong(imported[name]) for name in names & (imported or {}).keys()]
    for module in [value for value in values if type(value) is ModuleType]:
        parts = (module_dict(module)[name] for name in names & module_dict(module).keys())
        values += [part for part in parts if type(part) is ModuleType]  # As in `torch._C`.
    if names & _STARTERS or any(map(_is_handle, values)):
        return True
    called = (f for f in nearby if depth and f.code.co_qualname in names and f.code is not code)
    return any(uses_a_handle(other, nearby, depth - 1) for other in called)


def assigners_of(name: str, nearby: list[Function]) -> list[Function]:
    return [f for f in _mentioning(name, nearby) if name in study(f.code).assigns]


def _module_code(name: str) -> CodeType | None:
    spec = module_dict(sys.modules[name]).get("__spec__")
    try:
        return spec.loader.get_code(name)  # type: ignore[no-any-return,union-attr]
    except (AttributeError, ImportError, OSError, SyntaxError):
        return None


def is_chosen(module: str, variable: str) -> bool:
    """Whether a module's text binds this variable in more than one place, as after an `if`."""
    code = _module_code(module)
    steps = dis.get_instructions(code) if code else ()
    return sum(step.opname == "STORE_NAME" and step.argval == variable for step in steps) > 1


def has_varying_import(module: str) -> bool:
    """Whether its top level reads the clock, draws a number, or asks about its process."""
    code = _module_code(module)
    return code is None or not _VARYING.isdisjoint(code.co_names)


def _constants(steps: Iterable[dis.Instruction]) -> list[object]:
    found = [step.argval for step in steps if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    for constant in found:
        found += constant if type(constant) in (tuple, frozenset) else ()
    return found


def _statements_binding(variable: str, code: CodeType) -> Iterator[dis.Instruction]:
    statement: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        if step.opname in ("STORE_NAME", "STORE_GLOBAL") and step.argval == variable:
            yield from statement
        has_ended = bool(statement) and statement[-1].opname.startswith(("STORE_", "POP_TOP"))
        if has_ended and not step.opname.startswith("STORE_"):
            statement = []
        statement.append(step)


def is_literal(value: object, module: str, variable: str | None = None) -> bool:
    """Whether a module's text spells out this constant: where it binds `variable`, or anywhere."""
    code = _module_code(module)
    if code is None:
        return False
    steps = (step for inner in _with_nested(code) for step in dis.get_instructions(inner))
    constants = _constants(steps if variable is None else _statements_binding(variable, code))
    return any(type(constant) is type(value) and constant == value for constant in constants)
