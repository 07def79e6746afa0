"""What is known about a notebook's values when its code is followed but not run."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mpnb.cli.check.findings import Place


@dataclass(eq=False)
class Value:
    """A value of which nothing is known, unless a subclass says more."""


UNKNOWN = Value()
# Depends on the machine in a way that cannot be worked out. Code that tests it may be guarding
# against the very fault that would be reported.
MACHINE = Value()


@dataclass(eq=False)
class OneOf(Value):
    options: list[Value]


@dataclass
class Constant(Value):
    value: Any

    __hash__ = Value.__hash__


NONE = Constant(None)


@dataclass(eq=False)
class Items(Value):
    """A list, tuple or set by position, or a dict by key."""

    entries: dict[Any, Value]
    exact: bool = True  # Otherwise the entries are only examples of what it holds.
    is_dict: bool = False

    @classmethod
    def of(cls, values: Iterable[Value], exact: bool = True) -> Items:
        return cls(dict(enumerate(values)), exact)

    def add(self, value: Value) -> None:
        self.exact = False
        self.entries[object()] = value


@dataclass
class Library(Value):
    """Something imported, by its dotted name, or an attribute of an object from a library."""

    name: str
    owner: Value | None = None

    __hash__ = Value.__hash__


@dataclass
class Arguments:
    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    complete: bool = True  # Otherwise `*` or `**` adds some that are not known.

    def get(self, index: int | None, keyword: str = "") -> Value:
        if index is not None and index < len(self.positional):
            return self.positional[index]
        return self.keywords.get(keyword, NONE if self.complete else UNKNOWN)

    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]


@dataclass(eq=False)
class Made(Value):
    """What a call into a library returned. `name` is that of the callable."""

    name: str
    place: Place
    arguments: Arguments = field(default_factory=Arguments)
    owner: Value | None = None
    attributes: dict[str, Value] = field(default_factory=dict)
    holds: list[Value] = field(default_factory=list)
    made_by: str = "kernel"  # Or "worker", or "spawn_safe" if a worker may make it again.


Replaced = dict[str, Value | None]  # What names were bound to. None is for nothing.


class Names(dict[str, Value]):
    """A branch is taken back by undoing what it bound. A copy would cost as much as all names."""

    _journals: tuple[Replaced, ...] = ()

    def __setitem__(self, name: str, value: Value) -> None:
        for journal in self._journals:
            journal.setdefault(name, self.get(name))
        super().__setitem__(name, value)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Replaced]:
        outer, journal = self._journals, Replaced()
        self._journals = (*outer, journal)
        try:
            yield journal
        finally:
            self._journals = outer

    def undo(self, journal: Replaced) -> dict[str, Value]:
        """Returns the bindings that were taken back."""
        undone = {name: self[name] for name in journal if name in self}
        for name, value in journal.items():
            if value is None:
                self.pop(name, None)
            else:
                super().__setitem__(name, value)
        return undone


@dataclass(eq=False)
class Scope:
    cell: int
    names: Names
    parent: Scope | None = None
    function: Function | None = None
    in_worker: bool = False
    global_names: set[str] = field(default_factory=set)
    returned: list[Value] = field(default_factory=list)
    yielded: list[Value] = field(default_factory=list)

    def place(self, node: ast.expr | ast.stmt) -> Place:
        return Place(self.cell, node.lineno)


@dataclass(eq=False)
class Function(Value):
    name: str
    place: Place
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Value]
    decorators: set[str] = field(default_factory=set)  # Those from libraries.
    owner: Class | None = None


@dataclass(eq=False)
class Class(Value):
    name: str
    place: Place
    bases: list[Value] = field(default_factory=list)
    attributes: Names = field(default_factory=Names)
    fields: list[str] = field(default_factory=list)  # Annotated names, as a dataclass takes them.

    def lineage(self) -> list[Value]:
        found: list[Value] = [self]
        for base in self.bases:
            found += base.lineage() if isinstance(base, Class) else [base]
        return list(dict.fromkeys(found))

    def find(self, name: str) -> Value | None:
        classes = (each for each in self.lineage() if isinstance(each, Class))
        return next((each.attributes[name] for each in classes if name in each.attributes), None)


@dataclass(eq=False)
class Instance(Value):
    of: Class
    place: Place
    attributes: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Super(Value):
    bases: Class
    instance: Value


@dataclass(eq=False)
class Bound(Value):
    """A method with its object, or a partial."""

    function: Value
    arguments: Arguments


def one_of(values: Iterable[Value]) -> Value:
    options: list[Value] = []
    for value in values:
        for option in value.options if isinstance(value, OneOf) else [value]:
            if len(options) < 16 and option not in options:
                options.append(option)
    if MACHINE in options:
        return MACHINE
    return OneOf(options) if len(options) > 1 else options[0] if options else UNKNOWN


def options(value: Value) -> list[Value]:
    return value.options if isinstance(value, OneOf) else [value]


def literal(value: Value, depth: int = 3) -> Any:
    """The Python value, with sequences as tuples; UNKNOWN if any of it is not known."""
    if isinstance(value, Constant):
        return value.value
    if isinstance(value, Items) and value.exact and not value.is_dict and depth:
        entries = tuple(literal(entry, depth - 1) for entry in value.entries.values())
        return UNKNOWN if UNKNOWN in entries else entries
    return UNKNOWN


def at_least(value: Value, minimum: int) -> bool:
    """Whether this is a count that may reach `minimum`, going by known numbers alone."""
    counts = [literal(option) for option in options(value)]
    return any(isinstance(count, int) and count >= minimum for count in counts)


def truth(value: Value) -> bool | None:
    if isinstance(value, Constant):
        return bool(value.value)
    if isinstance(value, Items) and value.exact:
        return bool(value.entries)
    return True if isinstance(value, Function | Class | Bound) else None


def pickled_with(value: Value) -> Iterator[tuple[str, Value]]:
    """The value and all that it is known to hold, each with the path that a user would write."""
    seen, pending = set(), [("", value)]
    for path, value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Instance) and any(map(value.of.find, ("__reduce__", "__reduce_ex__"))):
            continue
        yield path, value
        if isinstance(value, Instance) and value.of.find("__getstate__"):
            continue
        if isinstance(value, Instance | Made):
            pending += [(f"{path}.{name}", held) for name, held in value.attributes.items()]
        if isinstance(value, Made):
            pending += [(path, held) for held in value.holds]
        elif isinstance(value, OneOf):
            pending += [(path, held) for held in value.options]
        elif isinstance(value, Bound):
            # A method is pickled as its object and its name.
            is_method = isinstance(value.function, Function) and value.function.owner
            function = [] if is_method else [value.function]
            pending += [(path, held) for held in (*function, *value.arguments.values())]
        elif isinstance(value, Items):
            for key, held in value.entries.items():
                known = isinstance(key, str) or (value.exact and isinstance(key, int))
                pending.append((f"{path}[{repr(key) if known else '...'}]", held))
