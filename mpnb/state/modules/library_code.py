"""Reads a package's bytecode to find what the package's own code does with a name.

Comparing shows only that a slot has changed. The answers here let `policy` tell a user's setting
from the package's own flag: whether the package ever assigns the name itself, and whether a public
function stores its argument there. They are guesses, since they go by names alone.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, KeysView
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
# Code that uses these names starts or opens something. A copy of its flag would not.
_STARTERS = frozenset({
    "Thread", "Timer", "Popen", "start_new_thread", "QueueListener", "atexit",
    "O_RDONLY", "O_WRONLY", "O_RDWR", "mkstemp",
})  # fmt: skip
# A module whose top level uses these names may make other values at each import.
_VARYING_NAMES = frozenset({
    "time", "now", "today", "monotonic", "perf_counter", "random", "urandom", "uuid1", "uuid4",
    "getpid", "id", "hash", "set", "frozenset", "mkdtemp", "mkstemp", "argv", "modules", "stdout",
})  # fmt: skip
_VARIADIC = 0x04 | 0x08  # The code flags for `*args` and `**kwargs`.


class Function(NamedTuple):
    """A function's code, or code that is nested in it, with the function's globals."""

    code: CodeType
    namespace: dict[str, Any]


class CodeFacts(NamedTuple):
    """What one code object writes and returns."""

    edits: set[str]  # Names in statements that change a container.
    stores_locals_in: set[str]  # Those names of either kind whose statements use a local variable.
    computes: dict[str, set[str]]  # For each name that it assigns, those that the value is from.
    tests: set[str]  # Names in conditions.
    returns_no_result: bool  # It returns None, or one of its arguments as a decorator does.

    @property
    def assigns(self) -> KeysView[str]:
        """The globals, attributes and closure variables that it sets or deletes."""
        return self.computes.keys()


def _receivers_in(code: CodeType) -> set[str]:
    """Return the names by which a method may know its own instance or class.

    Its first parameter is one if it assigns an attribute of that, whatever it is called.
    """
    is_method = "." in code.co_qualname.rpartition("<locals>.")[2]
    first = code.co_varnames[0] if is_method and code.co_argcount else "self"
    if first not in ("self", "cls"):
        for load, store in itertools.pairwise(dis.get_instructions(code)):
            loaded = load.argval[-1] if type(load.argval) is tuple and load.argval else load.argval
            if store.opname == "STORE_ATTR" and "LOAD_FAST" in load.opname and loaded == first:
                return {"self", "cls", first}
    return {"self", "cls"}


@functools.lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> CodeFacts:
    """Read one code object, statement by statement, leaving out the code that is nested in it."""
    edits, stores_locals_in, tests = set[str](), set[str](), set[str]()
    computes: dict[str, set[str]] = {}
    returns_no_result = True
    names, uses_local = set[str](), False  # Of the statement so far.
    operands = set[str]()  # Those of the names that come after its last condition.
    receivers, last = _receivers_in(code), None
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        written = set()
        if "LOAD_FAST" in operation or operation in ("LOAD_DEREF", "LOAD_CLOSURE"):
            variables = (
                set(instruction.argval)
                if type(instruction.argval) is tuple
                else {instruction.argval}
            )
            uses_local |= bool(variables - receivers)
            if operation == "LOAD_DEREF":
                names |= variables
        elif operation in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            names.add(instruction.argval)
            operands.add(instruction.argval)
        elif operation.startswith("POP_JUMP"):
            tests |= operands
        elif operation in _ASSIGNING:
            written = {instruction.argval}
            computes.setdefault(instruction.argval, set()).update(operands)
        elif operation.startswith("RETURN_") or operation == "YIELD_VALUE":
            source = instruction if operation == "RETURN_CONST" else last or instruction
            is_none = "CONST" in source.opname and source.argval is None
            arguments = code.co_varnames[: code.co_argcount]
            is_argument = "LOAD_FAST" in source.opname and source.argval in arguments
            returns_no_result &= is_none or is_argument
        if operation.startswith(_ENDS_A_STATEMENT):
            operands = set()
            if operation.endswith(("_SUBSCR", "_SLICE")) or names & _EDITING_METHODS:
                edits |= names
                written |= names
            if uses_local:
                stores_locals_in |= written
            if "JUMP" not in operation and "LOAD" not in operation:
                names, uses_local = set(), False
        last = instruction
    return CodeFacts(edits, stores_locals_in, computes, tests, returns_no_result)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and all that is nested in it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from with_nested(constant)


def _functions_among(values: Iterable[Any], package: str) -> Iterator[FunctionType]:
    """Yield a package's functions among these values, their methods and what they wrap."""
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
                if exclusions.home_of_class(value) == package:
                    waiting += list(class_dict(value).values())
                continue
            waiting.append(vars(value).get("__wrapped__"))
            if kind is FunctionType and exclusions.home_of(value) == package:
                yield value


@functools.lru_cache(maxsize=8192)
def _functions_of(name: str, _version: int) -> tuple[Function, ...]:
    """Do the work of `functions_of`. `_version` only keeps the cache from going stale."""
    package = baseline.packages[exclusions.package_of(name)]
    module = package.modules[name][0]
    variables: Any = baseline.original(module, accessors.VARIABLES) or {}
    values = (
        v for v in variables.values() if not issubclass(type(v), type) or _is_defined_in(v, name)
    )
    found = _functions_among(values, package.name)
    return tuple(Function(code, f.__globals__) for f in found for code in with_nested(f.__code__))


def _is_defined_in(cls: type, module: str) -> bool:
    """Whether this class claims to be from this module, or from a package above it.

    This keeps a class that many modules import from being read for each.
    """
    home = class_dict(cls).get("__module__")
    return home == module or type(home) is not str or module.startswith(f"{home}.")


def functions_of(module: str) -> tuple[Function, ...]:
    """Return the package's functions and methods that this module's import left in it."""
    package = baseline.packages.get(exclusions.package_of(module))
    return _functions_of(module, package.version) if package and module in package.modules else ()


def _mentioning(name: str, functions: Iterable[Function]) -> Iterator[Function]:
    return (f for f in functions if name in f.code.co_names or name in f.code.co_freevars)


def functions_near(owners: list[Any]) -> list[Function]:
    """Return the functions of the first object's module, and of all their classes' modules."""
    classes = [o if issubclass(type(o), type) else type(o) for o in owners]
    homes = (
        class_dict(base).get("__module__") for cls in classes for base in accessors.bases_of(cls)
    )
    modules = dict.fromkeys([baseline.module_of(owners[0]), *homes])
    return [function for name in modules if type(name) is str for function in functions_of(name)]


def _functions_in(package: baseline.Package) -> Iterator[Function]:
    return (function for module in list(package.modules) for function in functions_of(module))


def _may_write(function: Function, name: str, *, in_place: bool) -> bool:
    if not in_place:
        return name in facts_of(function.code).assigns
    return bool(facts_of(function.code).edits)  # Perhaps through a local variable.


def is_written(
    name: str, package: baseline.Package, nearby: list[Function], *, in_place: bool
) -> bool:
    """Whether any function of the package assigns this name or, `in_place`, edits what it holds."""
    if any(name in function.code.co_consts for function in nearby):  # As for `setattr`.
        return True
    return any(
        _may_write(function, name, in_place=in_place)
        for functions in (nearby, _functions_in(package))
        for function in _mentioning(name, functions)
    )


def _is_public(code: CodeType) -> bool:
    name = code.co_qualname.partition(".<locals>")[0].rpartition(".")[2]
    return not name.startswith("_") or name in _HOOKS_FOR_SETTING


def _takes_arguments(code: CodeType) -> bool:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return bool(set(names) - {"self", "cls"} or code.co_flags & _VARIADIC)


def _public_setter(function: Function, package: baseline.Package, depth: int) -> Function | None:
    """Return this function if it is a public setter, or else one that calls it, or None.

    A setter takes arguments and returns no result. `depth` limits the chain of callers.
    """
    code = function.code
    if not (_takes_arguments(code) and facts_of(code).returns_no_result):
        return None
    if _is_public(code):
        return function
    state = package.version, len(package.modules)
    return _setter_calling(code.co_name, package, state, depth) if depth else None


@functools.lru_cache(4096)
def _setter_calling(
    name: str, package: baseline.Package, _state: object, depth: int
) -> Function | None:
    """Return a public setter that calls this name. `_state` keeps the cache from going stale."""
    callers = _mentioning(name, _functions_in(package))
    for caller in callers:
        if setter := _public_setter(caller, package, depth - 1):
            return setter
    return None


def setters_of(name: str, package: baseline.Package, nearby: list[Function]) -> list[Function]:
    """Return the public functions that store their arguments under this name, or have it done."""
    storing = (f for f in _mentioning(name, nearby) if name in facts_of(f.code).stores_locals_in)
    return [setter for function in storing if (setter := _public_setter(function, package, 2))]


def is_returned_by_a_getter(name: str, module: str) -> bool:
    """Whether a public function does nothing but give this variable out."""
    codes = (function.code for function in functions_of(module))
    return any(c.co_names == (name,) and _is_public(c) and not facts_of(c).assigns for c in codes)


def is_set_by_a_command(name: str, nearby: list[Function]) -> bool:
    """Whether a public function that is called only for its effect assigns it."""
    return any(
        _is_public(code) and name in facts_of(code).assigns and facts_of(code).returns_no_result
        for code, _ in _mentioning(name, nearby)
    )


def _is_handle(value: Any) -> bool:
    """Whether this value leads to state in C: a connection, a file, or a native library."""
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
    """Whether a function uses a handle or starts something, itself or through those `nearby`."""
    code, namespace = function
    names = set(code.co_names)
    home = sys.modules.get(namespace.get("__name__", ""))
    imported: Any = baseline.original(home, accessors.VARIABLES) or {}
    values = [baseline.dereference(imported[name]) for name in names & imported.keys()]
    for module in [value for value in values if type(value) is ModuleType]:
        parts = (module_dict(module)[name] for name in names & module_dict(module).keys())
        values += [part for part in parts if type(part) is ModuleType]  # As in `torch._C`.
    if names & _STARTERS or any(map(_is_handle, values)):
        return True
    called = (f for f in nearby if depth and f.code.co_qualname in names and f.code is not code)
    return any(uses_a_handle(other, nearby, depth - 1) for other in called)


def assigners_of(name: str, nearby: list[Function]) -> list[Function]:
    return [f for f in _mentioning(name, nearby) if name in facts_of(f.code).assigns]


def is_guard(name: str, function: Function) -> bool:
    """Whether a function tests this name and then sets it, so as to do something only once."""
    facts = facts_of(function.code)
    return name in facts.tests and name not in facts.computes[name]


def _makes_a_label(function: Function, attribute: str) -> bool:
    computes = facts_of(function.code).computes
    is_drawn = not computes[attribute].isdisjoint({"next", *_VARYING_NAMES})
    advances_a_counter = any(name in read for name, read in computes.items() if name != attribute)
    return is_drawn or advances_a_counter


def labels_itself(instance: object, attribute: str) -> bool:
    """Whether this attribute is a serial number or a token, which differs at each import.

    That is so if each function that assigns it draws it, or advances a counter.
    """
    assigners = assigners_of(attribute, functions_near([instance]))
    return bool(assigners) and all(_makes_a_label(each, attribute) for each in assigners)


def module_code(name: str) -> CodeType | None:
    """Read the code of a module's top level again."""
    spec = module_dict(sys.modules[name]).get("__spec__")
    try:
        return spec.loader.get_code(name)  # type: ignore[no-any-return,union-attr]
    except (AttributeError, ImportError, OSError, SyntaxError):
        return None


def is_chosen(module: str, variable: str) -> bool:
    """Whether a module's text binds this variable in more than one place, as after an `if`."""
    code = module_code(module)
    instructions = dis.get_instructions(code) if code else ()
    return (
        sum(
            instruction.opname == "STORE_NAME" and instruction.argval == variable
            for instruction in instructions
        )
        > 1
    )


def has_varying_import(module: str) -> bool:
    """Whether a module's top level reads the clock, draws a number, or asks about its process."""
    code = module_code(module)
    return code is None or not _VARYING_NAMES.isdisjoint(code.co_names)


def _constants(instructions: Iterable[dis.Instruction]) -> list[object]:
    """Return the constants that these instructions load, with those in tuples and frozensets."""
    found = [
        instruction.argval
        for instruction in instructions
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    ]
    for constant in found:
        found += constant if type(constant) in (tuple, frozenset) else ()
    return found


def _statements_binding(variable: str, code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of the statements that bind this variable."""
    statement: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_NAME", "STORE_GLOBAL") and instruction.argval == variable:
            yield from statement
        has_ended = bool(statement) and statement[-1].opname.startswith(("STORE_", "POP_TOP"))
        if has_ended and not instruction.opname.startswith("STORE_"):
            statement = []
        statement.append(instruction)


def is_literal(value: object, module: str, variable: str | None = None) -> bool:
    """Whether a module's text spells out this constant: where it binds `variable`, or anywhere."""
    code = module_code(module)
    if code is None:
        return False
    instructions = (
        instruction for inner in with_nested(code) for instruction in dis.get_instructions(inner)
    )
    constants = _constants(
        instructions if variable is None else _statements_binding(variable, code)
    )
    return any(type(constant) is type(value) and constant == value for constant in constants)
