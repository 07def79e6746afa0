"""In the kernel: knows which cells are `%%spawn_safe` modules, and what workers run for them.

The sender of globals is given this module as its `CellModules`, and calls `current`, `recipe` and
`without_uncopyable`. `mpnb.ipython.spawn_safe` fills and empties the tables of modules.
"""

from __future__ import annotations

import ast
import contextlib
import gc
import inspect
import io
import itertools
import os
import sys
from types import CodeType, FunctionType
from typing import Any

from mpnb.base import journal, log
from mpnb.base.host import host, place
from mpnb.namespace import bytecode, identity, serials, syntax
from mpnb.namespace.bytecode import Reads
from mpnb.namespace.cells import Cell, record, running_cell_frame
from mpnb.serialize import files, inspection, paths
from mpnb.serialize.calls import Call
from mpnb.serialize.definitions import Kept
from mpnb.serialize.pickler import can_cross
from mpnb.spawn_safe import guarded_script, replay

modules: dict[str, CellModule] = {}  # Those whose cells ran to their end, oldest first.
unfinished: list[CellModule] = []  # Those whose cells are running.
_versions = itertools.count(1)
_told: set[tuple[str, int]] = set()  # What `_tell_once` has said, by name and version.
_FUTURE_ANNOTATIONS = 0x1000000  # The compiler's flag for `from __future__ import annotations`.
_WOULD_OVERWRITE = "opening the file again could destroy what has been written"


class CellModule:
    """One run of a `%%spawn_safe` cell: its statements, and the values that they left."""

    def __init__(self, name: str, file: str, setup: bool, cell: Cell, compiled: CodeType) -> None:
        """Start as the cell begins. `compiled` is any of its code, for the file name and flags."""
        self.name, self.file, self.setup, self.cell = name, file, setup, cell
        self.filename = compiled.co_filename
        self._flags = compiled.co_flags & _FUTURE_ANNOTATIONS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.version, self._began = next(_versions), serials.now()
        self.names: set[str] = set()
        self.pinned: dict[str, Any] = {}
        self._before = dict(host.main_namespace)
        self._statements: list[ast.stmt] = []  # Those that a worker could repeat.
        self._values: dict[str, serials.Witness] = {}  # What they bound.
        self._inputs: dict[str, tuple[serials.Witness, bytes | None]] = {}  # What they read.
        self._fingerprints: dict[str, bytes | None] = {}  # Of `_values`.
        # The earlier values of names that a setup cell read, and then assigned.
        self._overwritten: dict[str, object] = {}

    def compile(self, node: ast.stmt) -> CodeType:
        tree = ast.Module([node], [])
        compiled: CodeType = compile(tree, self.filename, "exec", self._flags, dont_inherit=True)
        return compiled

    def take_stock(self, up_to_line: int = sys.maxsize) -> None:
        """Note what the statements that have run so far left in the namespace."""
        statements = [n for n in self.cell.statements() if (n.end_lineno or 0) < up_to_line]
        if len(statements) != len(self._statements):
            self.version = next(_versions)
        self._statements = [
            node
            for node in statements
            if not (syntax.is_main_guard(node) or syntax.uses_shell(node))
            if not self.cell.started_workers(node)
        ]
        self._drop_dependent_statements(statements)
        namespace = host.main_namespace
        self.names = set().union(*map(syntax.names_bound, statements)) & namespace.keys()
        own = set().union(*map(syntax.names_bound, self._statements))
        if self.setup and len(self._statements) + 1 >= len(statements):
            # Which also finds what its functions set with `global`.
            before = self._before
            own |= {
                n
                for n in serials.user_names()
                if before.get(n, serials.MISSING) is not namespace[n]
            }
        self._values = {name: serials.witness(namespace[name]) for name in own & namespace.keys()}
        self._fingerprints = {n: inspection.fingerprint(namespace[n]) for n in self._values}
        bound: set[str] = set()
        for node in self._statements:
            for name in syntax.names_read_at_once(node) & namespace.keys():
                value = namespace[name]
                self._inputs[name] = serials.witness(value), inspection.fingerprint(value)
                if self.setup and name in own - bound and name in self._before:
                    self._overwritten[name] = self._before[name]
            bound |= syntax.names_bound(node)

    def _drop_dependent_statements(self, statements: list[ast.stmt]) -> None:
        """Leave out the statements that read what an omitted statement binds.

        `pool.map(…)` starts nothing, but cannot run where `pool = Pool()` did not.
        """
        lacking: set[str] = set()
        for node in statements:
            if node in self._statements and syntax.names_read_at_once(node) & lacking:
                self._statements.remove(node)
            if node in self._statements:
                lacking -= syntax.names_bound(node)
            elif not syntax.uses_shell(node):
                lacking |= syntax.names_bound(node)

    def finish(self) -> None:
        self.take_stock()
        self._before = {}

    def replaced(self, names: set[str]) -> dict[str, object]:
        """Return what these names held before the cell, for those that it has rebound."""
        now = host.main_namespace
        return {n: old for n, old in self._before.items() if n in names and now.get(n) is not old}

    def holds(self, name: str) -> bool:
        """Whether the name still has the value that this cell gave it."""
        value = host.main_namespace.get(name, serials.MISSING)
        return name in self._values and serials.is_witnessed(self._values[name], value)

    def _definitions(self) -> dict[str, object]:
        """Return what the replayed `def` and `class` statements made, where names still hold it."""
        found = {}
        for node in filter(self._is_replayed, self._statements):
            for part in syntax.outside_definitions(node):
                if isinstance(part, syntax.Definition) and self.holds(part.name):
                    found[part.name] = host.main_namespace[part.name]
        return found

    def _is_replayed(self, node: ast.stmt) -> bool:
        """Whether workers run this statement. They skip a definition that opens a file to write."""
        if self.setup:
            return True
        if isinstance(node, syntax.Definition):
            value = host.main_namespace.get(node.name)
            if not self.holds(node.name) or syntax.opens_for_writing(node):
                return False
            parts = vars(value).values() if isinstance(value, type) else ()
            defaults = getattr(value, "__defaults__", None) or ()
            return not any(map(_is_writable, [*parts, *defaults]))
        return syntax.declares(node) or syntax.is_literal_assignment(node)

    def own_bindings(self) -> dict[str, int]:
        """Return the serial numbers of names that a worker makes for itself, and is not sent."""
        names = set(filter(self.holds, self._values)) if self.setup else self._kept_definitions()
        return {name: serials.serial(name) for name in names}

    def _kept_definitions(self) -> set[str]:
        """Return the definitions that a library's decorator made into another kind of object.

        For those, the worker's own is right.
        """
        return {
            name
            for name, value in self._definitions().items()
            if not identity.is_definition(value) and type(value).__module__ != "__main__"
        }

    def _tokens(self) -> dict[str, str]:
        values = self._definitions()
        if self.setup:
            values |= {n: host.main_namespace[n] for n in filter(self.holds, self._values)}
        return {
            name: identity.token_of(value)
            for name, value in values.items()
            if identity.is_definition(value) and not identity.is_importable(value)
        }

    def replayed_tokens(self) -> set[str]:
        return set() if self.setup else set(self._tokens().values())

    def _deleted_inputs(self) -> dict[str, object]:
        """Return the values that a setup cell read, whose names `del` or `%reset` has removed."""
        gone = self._inputs.keys() - host.main_namespace.keys() if self.setup else set()
        found = {name: self._inputs[name][0]() for name in gone - self.names}
        return {n: v for n, v in found.items() if serials.is_witnessed(self._inputs[n][0], v)}

    def step(self) -> tuple[replay.Run, Reads]:
        """Return what a worker runs for this cell, and the globals that it needs."""
        nodes = list(filter(self._is_replayed, self._statements))
        compiled = [self.compile(node) for node in nodes]
        reads = Reads(names=set(self._definitions()))
        read_at_once = set().union(*map(syntax.names_read_at_once, nodes))
        for piece in compiled:
            reads.add(bytecode.reads_of(piece))
        # A decorator or a setup statement may call the cell's own functions.
        calls = self.setup or not read_at_once.isdisjoint(self._definitions())
        inputs = self._deleted_inputs() | self._overwritten
        run = replay.Run(
            name=self.name,
            file=self.file,
            names=self.names,
            pinned={name: value for name, value in self.pinned.items() if can_cross(value)},
            setup=self.setup,
            statements=compiled,
            reads=reads.names if calls else read_at_once,
            inputs={name: value for name, value in inputs.items() if can_cross(value)},
            tokens=self._tokens(),
            own=self.own_bindings(),
            began=self._began,
        )
        return run, reads

    def recipe(self, name: str, culprit: object) -> tuple[Call, Reads] | str:
        """Return a call that makes a value again, or the reason why that would give another one.

        `culprit` is the part of the value that cannot be copied.
        """
        makers = [node for node in self._statements if name in syntax.names_bound(node)]
        node = makers[-1] if makers else None
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            return "a plain assignment did not make it"
        if _is_writable(culprit) or syntax.opens_for_writing(node):
            return _WOULD_OVERWRITE
        changed = self._fingerprints[name] != inspection.fingerprint(host.main_namespace[name])
        changed |= syntax.is_literal_assignment(node) or _has_been_advanced(culprit)
        if changed or _used_since(name, self.cell, node):
            return "it has been used since it was made, so a new one would differ"
        later = self._statements[self._statements.index(node) :]
        reassigned = set().union(*map(syntax.names_bound, later))
        for read in syntax.names_read_at_once(node) & self._inputs.keys():
            seen, fingerprint = self._inputs[read]
            value = host.main_namespace.get(read, serials.MISSING)
            same = serials.is_witnessed(seen, value) and read not in reassigned
            edited_here = any(_edits(n, read) for n in later[1:]) and not inspect.ismodule(value)
            if not same or edited_here or fingerprint != inspection.fingerprint(value):
                return f"it was made from `{read}`, which has changed since"
        compiled = self.compile(node)
        reads = Reads()
        reads.add(bytecode.reads_of(compiled))
        _tell_once(name, self.version, place(self.filename, node.lineno))
        return Call(replay.rebuild, compiled, name, self.version, reads.names), reads


def _edits(node: ast.stmt, name: str) -> bool:
    """Whether a statement may change a variable in place, by a bare call or an assignment."""
    called = isinstance(node, ast.Expr) and name in syntax.names_read_at_once(node)
    return called or name in syntax.names_changed(node)


def _used_since(name: str, cell: Cell, node: ast.stmt) -> bool:
    return record.last_mention.get(name, (0, 0)) > (cell.order, node.end_lineno or 0)


def _has_been_advanced(value: object) -> bool:
    """Whether a value is a generator that has started, or an SQLite connection that has written."""
    if inspect.isgenerator(value):
        return inspect.getgeneratorstate(value) != inspect.GEN_CREATED
    return type(value).__module__ == "sqlite3" and getattr(value, "total_changes", 0) > 0


def _is_writable(value: object) -> bool:
    """Whether a value is a file open for writing, or something like a `csv.writer` around one."""
    near = [value, *gc.get_referents(value)[:20]] if not identity.is_definition(value) else []
    for part in near:
        part = getattr(part, "__self__", part) if inspect.isbuiltin(part) else part
        if isinstance(part, io.IOBase) and not hasattr(part, "getvalue"):
            with contextlib.suppress(ValueError):
                if part.writable() and part not in (sys.stdout, sys.stderr):
                    return True
    return False


def _tell_once(name: str, version: int, where: str) -> None:
    if (name, version) not in _told:
        _told.add((name, version))
        journal.say(f"`{name}` cannot be copied, so each worker makes its own ({where}).")


def current() -> list[Any]:
    """Return the modules in force, with as much of a running one as has run."""
    found = dict(modules)
    for module in unfinished:
        if (frame := running_cell_frame()) and frame.f_code.co_filename == module.filename:
            module.take_stock(frame.f_lineno)
        found[module.name] = module
    return list((found | replay.runs).values())


def recipe(name: str, failure: paths.Failure) -> tuple[Call, Reads] | None:
    """Return a way to make a global that cannot be copied.

    If a cell module made it and there is no such way, `failure` is changed to say why.
    """
    if name in replay.recipes:
        return replay.recipes[name]
    for module in reversed([*modules.values(), *unfinished]):
        if module.holds(name):
            found = module.recipe(name, failure.culprit)
            if failure.cause == files.WRITABLE and not isinstance(found, str):
                found = _WOULD_OVERWRITE
            if not isinstance(found, str):
                return found
            failure.cause = f"it cannot be copied, and {found}"
            failure.fix = (
                "start that cell with %%spawn_safe --setup, so each worker runs all of it,\n"
                + paths.WITHOUT_WORKERS
            )
            return None
    return guarded_script.recipe(name)


def without_uncopyable(definition: Any, parts: dict[str, Any]) -> dict[str, object]:
    """Return a replayed definition's parts, without those that cannot be copied.

    The worker ran this definition itself, so it keeps its own of those.
    """
    owner = definition.__qualname__

    def copied(name: str, value: object) -> bool:
        if type(value) in paths.ATOMS or can_cross(value, definition):
            return True
        if f"{owner}.{name}" in record.last_mention and type(value) is not FunctionType:
            return True  # It may have changed since, so let it fail.
        _tell_once(f"{owner}.{name}", id(definition), "by running its definition")
        return False

    def keep(name: str, value: object) -> object:
        return value if copied(name, value) else Kept

    if isinstance(definition, type):
        return {name: value for name, value in parts.items() if copied(name, value)}
    defaults = tuple(keep("__defaults__", value) for value in parts["__defaults__"] or ())
    keywords = {name: keep(name, value) for name, value in (parts["__kwdefaults__"] or {}).items()}
    return parts | {"__defaults__": defaults or None, "__kwdefaults__": keywords or None}


def remove(name: str) -> None:
    if module := modules.pop(name, None):
        sys.modules.pop(name, None)
        with log.ignoring(OSError, doing="removing a cell's module"):
            os.unlink(module.file)
