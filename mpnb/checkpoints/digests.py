"""Digests a value or a piece of code, so that equal ones are recognised in another process.

A pickle would not do. Its bytes depend on the order of a set, on which strings are one object, and
on line numbers. Nor would `inspection.fingerprint`, which need hold only within one process.

A class or a function that has a name of its own counts by that name. What it does is a dependency,
which is compared by itself, so that an edit to a helper is reported as that. The digester notes
each such name in `reached`, and `dependencies.py` follows them.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import hashlib
import inspect
import marshal
import os
import sys
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from mpnb.base.host import host
from mpnb.checkpoints import instructions, library_values
from mpnb.namespace import bytecode, identity, ownership, scripts
from mpnb.serialize import paths, reducers
from mpnb.serialize.pickler import cloudpickles_reducer, registered_reducer

Namespace = dict[str, Any]

_BY_VALUE = 2  # Later versions of marshal's format depend on reference counts.
_SIGNATURE_FLAGS = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
)
# Of a class's attributes: those that only describe it, and caches that fill as it is used.
_IGNORED = {
    "__doc__", "__module__", "__qualname__", "__firstlineno__", "__static_attributes__",
    "__annotate_func__", "__annotate__", "_abc_impl", "_value2member_map_",
}  # fmt: skip
_SPECIAL_DATA = {"__pydantic_fields__", "__private_attributes__"}  # They have pydantic's defaults.
_METHODS = (
    classmethod,
    staticmethod,
    property,
    functools.partialmethod,
    functools.singledispatchmethod,
)


class Unreadable(Exception):
    """A value holds something whose state cannot be seen. The message names its type."""


@dataclass
class Reached:
    """What the code in some values needs, beyond those values."""

    # Each global's namespace and name, by the name that the user is shown.
    variables: dict[str, tuple[Namespace, str]] = field(default_factory=dict)
    modules: dict[str, ModuleType] = field(default_factory=dict)
    imports: set[str] = field(default_factory=set)  # Modules whose files count, if the user's.
    words: set[str] = field(default_factory=set)  # The names of attributes and globals in the code.
    texts: set[str] = field(default_factory=set)  # Its strings.
    evaluates: bool = False  # It may read any global, through `eval` or `globals`.

    def __len__(self) -> int:
        """Return a number that grows whenever anything is added."""
        parts: list[Sized] = [self.variables, self.modules, self.imports, self.words, self.texts]
        return sum(map(len, parts)) + self.evaluates


def are_atoms(values: Any) -> bool:
    return paths.ATOM_IDS.issuperset(map(id, map(type, values)))


def _hash(*pieces: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return b"#" + digest.digest()[:16]


def _prefix_of(namespace: Namespace) -> str | None:
    """Return what goes before the names of these globals, or None if they are not the user's."""
    if namespace is host.main_namespace:
        return ""
    name = namespace.get("__name__")
    if scripts.of_namespace(namespace):
        return f"{os.path.basename(namespace.get('__file__', ''))}:"
    is_own = _is_imported(namespace) and ownership.is_users(str(name))
    return f"{name}." if is_own else None


def _is_imported(namespace: Namespace) -> bool:
    return getattr(sys.modules.get(str(namespace.get("__name__"))), "__dict__", None) is namespace


def home_of(definition: object) -> Namespace | None:
    """Return the user's namespace that has a class or a function under its own name, if any."""
    name, module = getattr(definition, "__qualname__", ""), sys.modules.get(definition.__module__)
    homes = [host.main_namespace, *(script.namespace for script in scripts.known())]
    if ownership.file_of(module) and ownership.is_users(definition.__module__):
        homes.append(vars(module))
    return next((home for home in homes if home.get(name) is definition), None)


class Digester:
    """Digests values that do not change while it lives. It reads each object once.

    With `as_global`, it reads what a worker would inherit, and lists in `unreadable` the types that
    it cannot see into. Otherwise it reads what a pickle would carry, and raises `Unreadable`.

    Each object gives a *token*: a hash of its parts' tokens. An object in a cycle also gets a
    number, by which it is known when it is met again. Numbers begin afresh for each value.
    """

    def __init__(self, reached: Reached, *, as_global: bool = False) -> None:
        self.reached, self._as_global = reached, as_global
        self.unreadable: list[str] = []
        self._tokens: dict[int, tuple[bytes, object]] = {}  # Each keeps its object, and so its id.
        self._rules: dict[int, tuple[Callable[[Any], Any] | None, type]] = {}
        self._open: set[int] = set()
        self._numbers: dict[int, tuple[int, object]] = {}
        self._cycles_met = 0

    def digest(self, value: object) -> str:
        self._open, self._numbers = set(), {}
        try:
            return _hash(self._token(value))[1:].hex()
        except RecursionError:
            return str(self._give_up("data that is nested too deeply"))

    def _give_up(self, what: str) -> library_values.Parts:
        if not self._as_global:
            raise Unreadable(what)
        self.unreadable.append(what)
        return "unreadable", what

    def _number(self, value: object) -> bytes:
        self._cycles_met += 1
        number, _ = self._numbers.setdefault(id(value), (len(self._numbers), value))
        return b"@%d." % number

    def _token(self, value: Any) -> bytes:
        if id(type(value)) in paths.ATOM_IDS:
            return marshal.dumps(value, _BY_VALUE)
        key = id(value)
        if known := self._tokens.get(key):
            return known[0]
        if key in self._open or key in self._numbers:
            return self._number(value)
        cycles = self._cycles_met
        self._open.add(key)
        token = self._new_token(value)
        self._open.discard(key)
        if cycles != self._cycles_met:
            return _hash(self._number(value), token)
        if type(value) is not memoryview:  # Which may be of a large temporary copy.
            self._tokens[key] = token, value
        return token

    def _new_token(self, value: Any) -> bytes:
        kind = type(value)
        if kind is tuple or kind is list:
            if are_atoms(value):
                return _hash(b"atoms", marshal.dumps(value, _BY_VALUE))
            return _hash(kind.__name__.encode(), *map(self._token, tuple(value)))
        if kind is set or kind is frozenset:
            return _hash(kind.__name__.encode(), *sorted(map(self._token, tuple(value))))
        if kind is dict:
            pairs = [(self._token(key), item) for key, item in value.copy().items()]
            pairs.sort(key=lambda pair: pair[0])
            return _hash(b"dict", *(key + self._token(item) for key, item in pairs))
        if kind is memoryview:
            layout = repr((value.format, value.shape)).encode()
            return _hash(b"memory", layout, value if value.c_contiguous else value.tobytes())
        return _hash(b"parts", *map(self._token, self._parts(value)))

    def _parts(self, value: Any) -> library_values.Parts:
        """Return what counts in anything but a built-in container."""
        kind = type(value)
        if identity.is_definition(value):
            return self._reference(value) or self.body(value)
        if issubclass(kind, ModuleType):
            return self._module(value)
        if kind is CodeType:
            return self._code(value)
        if kind is MethodType:
            return self._method(value)
        if kind is CellType:
            try:
                return "cell", value.cell_contents
            except ValueError:
                return ("empty cell",)
        if id(kind) not in self._rules:
            self._rules[id(kind)] = library_values.rule_for(kind), kind
        try:
            rule = self._rules[id(kind)][0]
            return (rule and rule(value)) or self._instance(value)
        except (Unreadable, RecursionError):
            raise
        except Exception:
            name = getattr(value, "name", None) if hasattr(kind, "fileno") else None
            return *self._give_up(paths.type_name(value)), name if type(name) is str else None

    def _instance(self, value: object) -> library_values.Parts:
        """Return what counts in an ordinary object, which is what pickle would be given."""
        kind = type(value)
        _, is_shared, _, _ = reducers.for_type(kind)
        if is_shared or kind.__module__.endswith(".sharedctypes"):
            return self._give_up(paths.type_name(value))
        if self._as_global and all(map(ownership.is_users_code, kind.__mro__[:-1])):
            return kind, object.__getstate__(value)  # Its own `__getstate__` may leave things out.
        if self._as_global and reducers.is_opaque(kind):  # Its pickle may not show all of it.
            self._give_up(paths.type_name(value))
        reducer = registered_reducer(kind) or cloudpickles_reducer(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return "global", getattr(value, "__module__", None), reduced
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        collect = list if isinstance(value, collections.OrderedDict) else dict
        return make, arguments, state, list(items or ()), collect(pairs or ())

    # Code.

    def _reference(self, definition: Any) -> library_values.Parts | None:
        """Return the name that a class or a function counts by, or None if it has none."""
        if home := home_of(definition):
            return "named", self._reach(home, definition.__qualname__)
        is_native = isinstance(definition, type) and identity.is_native(definition)
        if is_native or (
            identity.is_importable(definition) and not ownership.is_users_code(definition)
        ):
            return "installed", definition.__module__, definition.__qualname__
        return None

    def _reach(self, namespace: Namespace, name: str) -> str:
        label = f"{_prefix_of(namespace)}{name}"
        self.reached.variables[label] = namespace, name
        if _is_imported(namespace):
            self.reached.imports.add(namespace["__name__"])
        return label

    def body(self, definition: Any) -> library_values.Parts:
        """Return what counts in a class or a function itself."""
        if isinstance(definition, type):
            own = dict(_attributes_of(definition))
            return "class", definition.__qualname__, type(definition), definition.__bases__, own
        if type(definition) is not FunctionType:  # An `lru_cache`.
            return "cached", definition.__wrapped__
        if definition.__globals__ is vars(functools) and hasattr(definition, "registry"):
            return "singledispatch", dict(definition.registry)  # Without its cache.
        return *self.code_of(definition), *bound_values(definition)

    def code_of(self, function: FunctionType) -> library_values.Parts:
        """Return what counts in a function's code, and note the globals that it reads."""
        namespace, code = function.__globals__, function.__code__
        reads = bytecode.reads_of(code)
        scripts.of_function(function)  # Which registers its script.
        if _prefix_of(namespace) is None:
            # An installed module's globals are not followed. Generated code has a few of its own.
            names = () if _is_imported(namespace) else reads.names & namespace.keys()
            return "function", code, {name: namespace[name] for name in names}
        for name in reads.names | (reads.queried & namespace.keys()):
            if not scripts.is_special(name):
                self._reach(namespace, name)
        self._note_words(code)
        self.reached.evaluates |= not reads.lookups.isdisjoint(
            {bytecode.EVALUATES, bytecode.INDEXES_GLOBALS}
        )
        return "function", code

    def _note_words(self, code: CodeType) -> None:
        self.reached.words.update(code.co_names)
        for instruction in dis.get_instructions(code):
            argument = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                names = (f"{argument}.{word}" for word in code.co_names)  # They may be submodules.
                self.reached.imports.update([argument, *names])
            elif instruction.opcode in dis.hasconst and type(argument) is str:
                self.reached.texts.add(argument)
            elif type(argument) is CodeType:
                self._note_words(argument)

    def _code(self, code: CodeType) -> library_values.Parts:
        """Return a code object's signature and instructions, which have no line or docstring."""
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        flags = code.co_flags & _SIGNATURE_FLAGS
        return "code", counts, flags, code.co_varnames, *instructions.of_code(code)

    def _method(self, method: MethodType) -> library_values.Parts:
        owner, name = method.__self__, getattr(method.__func__, "__name__", "")
        found = getattr(owner if isinstance(owner, type) else type(owner), name, None)
        is_its_classs = getattr(found, "__func__", found) is method.__func__
        return "method", owner, name if is_its_classs else method.__func__

    def _module(self, module: ModuleType) -> library_values.Parts:
        name = str(identity.module_dict(module).get("__name__"))
        self.reached.modules[name] = module
        self.reached.imports.add(name)
        return "module", name


def bound_values(function: FunctionType) -> library_values.Parts:
    """Return the values that a function carries with it."""
    return function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)


def _attributes_of(cls: type) -> Iterator[tuple[str, object]]:
    """Yield the attributes that make a class what it is."""
    for name, value in list(vars(cls).items()):
        if name in _IGNORED or type(value) is enum.property:
            continue
        if name == "__hash__" and "__attrs_attrs__" in vars(cls):  # It holds the hash of a string.
            continue
        # Libraries keep tables under special names, in which addresses and caches are common.
        is_plain = (
            identity.is_definition(value) or isinstance(value, _METHODS) or are_atoms([value])
        )
        if is_plain or name in _SPECIAL_DATA or not scripts.is_special(name):
            yield name, value
