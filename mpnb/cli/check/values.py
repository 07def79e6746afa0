"""Describes what is known about a notebook's values when its code is followed but not run."""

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


MAX_OPTIONS = 16  # A `OneOf` drops any further ones.

UNKNOWN = Value()
# A value that depends on the machine in a way that cannot be worked out. Code that tests it may be
# guarding against the very fault that would be reported.
MACHINE = Value()


@dataclass(eq=False)
class OneOf(Value):
    """A value that may be any of several, as after an `if` whose condition is not known."""

    options: list[Value]


@dataclass
class Constant(Value):
    """A value that is known exactly, such as a number or a string."""

    value: Any

    __hash__ = Value.__hash__


NONE = Constant(None)


@dataclass(eq=False)
class Items(Value):
    """A collection. A list, tuple or set has its entries by position, and a dict by key."""

    entries: dict[Any, Value]
    exact: bool = True  # Otherwise the entries are only examples of what it holds.
    is_dict: bool = False

    @classmethod
    def of(cls, values: Iterable[Value], exact: bool = True) -> Items:
        return cls(dict(enumerate(values)), exact)

    def add(self, value: Value) -> None:
        """Add an entry whose position or key is not known."""
        self.exact = False
        self.entries[object()] = value


@dataclass
class Library(Value):
    """Something imported or built in, or an attribute of an object from a library.

    It is known by its dotted name: `mp.Pool().map` is "multiprocessing.Pool.map", and its `owner`
    is the pool. A name begins with "?" if the library is not known.
    """

    name: str
    owner: Value | None = None

    __hash__ = Value.__hash__


@dataclass
class Arguments:
    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    complete: bool = True  # Otherwise `*` or `**` adds some that are not known.

    def get(self, index: int | None, keyword: str = "") -> Value:
        """Return an argument by position or keyword.

        One that was not given is `NONE`, or `UNKNOWN` if `*` or `**` may have given it.
        """
        if index is not None and index < len(self.positional):
            return self.positional[index]
        return self.keywords.get(keyword, NONE if self.complete else UNKNOWN)

    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]


@dataclass(eq=False)
class CallResult(Value):
    """What a call into a library returned, or a generator. `name` is the callable's."""

    name: str
    place: Place
    arguments: Arguments = field(default_factory=Arguments)
    owner: Value | None = None  # The object whose method was called.
    attributes: dict[str, Value] = field(default_factory=dict)
    holds: list[Value] = field(default_factory=list)  # What it keeps, or yields if a generator.
    made_by: str = "kernel"  # Or "worker", or "spawn_safe" if a worker may make it again.


UndoLog = dict[str, Value | None]  # The earlier value of each name, or None if it was unbound.


class Names(dict[str, Value]):
    """A scope's variables, whose changes can be recorded and undone.

    That is how a branch is taken back. A copy for each branch would cost as much as all the names.
    """

    _undo_logs: tuple[UndoLog, ...] = ()

    def __setitem__(self, name: str, value: Value) -> None:
        for undo_log in self._undo_logs:
            undo_log.setdefault(name, self.get(name))
        super().__setitem__(name, value)

    @contextlib.contextmanager
    def recording(self) -> Iterator[UndoLog]:
        """Log the earlier value of each name that is bound in the block. Blocks may nest."""
        outer, undo_log = self._undo_logs, UndoLog()
        self._undo_logs = (*outer, undo_log)
        try:
            yield undo_log
        finally:
            self._undo_logs = outer

    def undo(self, undo_log: UndoLog) -> dict[str, Value]:
        """Restore the logged names, and return the bindings that were taken back."""
        undone = {name: self[name] for name in undo_log if name in self}
        for name, value in undo_log.items():
            if value is None:
                self.pop(name, None)
            else:
                super().__setitem__(name, value)
        return undone


@dataclass(eq=False)
class Scope:
    """The top level of a cell, a class body, a comprehension or one call of a function."""

    cell: int
    names: Names
    parent: Scope | None = None
    function: Function | None = None
    in_worker: bool = False  # Its variables are made in the worker, so they are never sent.
    global_names: set[str] = field(default_factory=set)
    returned: list[Value] = field(default_factory=list)
    yielded: list[Value] = field(default_factory=list)

    def place(self, node: ast.expr | ast.stmt) -> Place:
        return Place(self.cell, node.lineno)


@dataclass(eq=False)
class Function(Value):
    """A function or lambda that the notebook defines."""

    name: str
    place: Place
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Value]
    decorators: set[str] = field(default_factory=set)  # Those from libraries.
    owner: Class | None = None


@dataclass(eq=False)
class Class(Value):
    """A class that the notebook defines."""

    name: str
    place: Place
    bases: list[Value] = field(default_factory=list)
    attributes: Names = field(default_factory=Names)
    fields: list[str] = field(default_factory=list)  # Annotated names, as a dataclass takes them.

    def lineage(self) -> list[Value]:
        """Return the class and all its bases, depth first."""
        found: list[Value] = [self]
        for base in self.bases:
            found += base.lineage() if isinstance(base, Class) else [base]
        return list(dict.fromkeys(found))

    def find(self, name: str) -> Value | None:
        """Return an attribute that the class, or a base from the notebook, defines."""
        for each in self.lineage():
            if isinstance(each, Class) and name in each.attributes:
                return each.attributes[name]
        return None


@dataclass(eq=False)
class Instance(Value):
    """An instance of one of the notebook's classes."""

    of: Class
    place: Place
    attributes: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Super(Value):
    """What `super()` returns."""

    bases: Class  # A class with the same bases as the method's own, and no attributes.
    instance: Value


@dataclass(eq=False)
class Bound(Value):
    """A method with its object, or a partial."""

    function: Value
    arguments: Arguments


def one_of(values: Iterable[Value]) -> Value:
    """Merge alternatives into one value. If any is `MACHINE`, so is the result."""
    distinct: list[Value] = []
    for value in values:
        for option in options(value):
            if len(distinct) < MAX_OPTIONS and option not in distinct:
                distinct.append(option)
    if MACHINE in distinct:
        return MACHINE
    if len(distinct) > 1:
        return OneOf(distinct)
    return distinct[0] if distinct else UNKNOWN


def options(value: Value) -> list[Value]:
    return value.options if isinstance(value, OneOf) else [value]


def literal(value: Value, depth: int = 3) -> Any:
    """Return the Python value, with sequences as tuples, or `UNKNOWN` if any part is unknown."""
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
    """Return whether the value is true, or None if that is not known."""
    if isinstance(value, Constant):
        return bool(value.value)
    if isinstance(value, Items) and value.exact:
        return bool(value.entries)
    return True if isinstance(value, Function | Class | Bound) else None


def pickled_with(value: Value) -> Iterator[tuple[str, Value]]:
    """Yield the value and all that is known to be pickled with it.

    Each comes with the path that a user would write, such as `.files['log']`. An instance with a
    `__reduce__` or `__reduce_ex__` is left out, and one with a `__getstate__` is not looked into.
    """
    seen, pending = set(), [("", value)]
    for path, value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Instance) and (
            value.of.find("__reduce__") or value.of.find("__reduce_ex__")
        ):
            continue
        yield path, value
        if isinstance(value, Instance) and value.of.find("__getstate__"):
            continue
        if isinstance(value, Instance | CallResult):
            pending += [(f"{path}.{name}", held) for name, held in value.attributes.items()]
        if isinstance(value, CallResult):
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
