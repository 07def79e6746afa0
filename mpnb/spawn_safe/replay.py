"""Runs a `%%spawn_safe` cell in a worker: its definitions, or all of a `--setup` cell.

The kernel uses this file too: it makes each `Run`, and calls `publish` for its own imports.
"""

from __future__ import annotations

import gc
import importlib.util
import inspect
import sys
from dataclasses import dataclass, field, replace
from types import CodeType, ModuleType
from typing import Any

from mpnb.base import journal
from mpnb.base.errors import TransferError, one_line
from mpnb.base.host import host
from mpnb.namespace import identity, serials
from mpnb.namespace.bytecode import Reads
from mpnb.serialize.calls import Call
from mpnb.state.modules import updates
from mpnb.state.receiver import global_value, receiver

# What this worker ran and made again, so that workers of its own can do the same.
runs: dict[str, Run] = {}
recipes: dict[str, tuple[Call, Reads]] = {}
# By name: the version of its cell module, and the value.
_rebuilt: dict[str, tuple[int, object]] = {}


class NotebookView(ModuleType):
    """The module that `import NAME` gives: it has the notebook's own objects, and not new ones."""

    def __getattr__(self, name: str) -> Any:
        if name in self.__notebook_names__:
            try:
                return global_value(name)
            except KeyError:
                pass
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self.__notebook_names__})


def publish(name: str, file: str, names: set[str], pinned: dict[str, object]) -> None:
    """Put a cell's module in `sys.modules`, or bring the one that is there up to date.

    `pinned` are objects of the module that a failed run of its cell replaced in the notebook.
    """
    module = sys.modules.get(name)
    if not isinstance(module, NotebookView):
        module = sys.modules[name] = NotebookView(name)
    for old in vars(module).get("__notebook_names__", ()):
        vars(module).pop(old, None)
    vars(module).update(
        pinned,
        __file__=file,
        __spec__=importlib.util.spec_from_file_location(name, file),
        __notebook_names__=names,
        __all__=sorted(name for name in names if name[:1] != "_"),
    )


def _execute(statement: CodeType, local: dict[str, object] | None = None) -> None:
    """Run one statement in the notebook's namespace, and wait for it if it has an `await`."""
    outcome = eval(statement, host.main_namespace, local)
    if inspect.iscoroutine(outcome):
        import asyncio

        asyncio.run(outcome)


@dataclass
class Run:
    """The step that runs one cell in a worker. `CellModule.step` makes it."""

    name: str
    file: str
    names: set[str]
    pinned: dict[str, Any]
    setup: bool
    statements: list[CodeType]
    reads: set[str]  # The globals that must be bound before the statements run.
    inputs: dict[str, object]  # Values from earlier cells that the cell reads and then overwrites.
    tokens: dict[str, str]  # Of the cell's classes and functions, by name.
    own: dict[str, int]  # The serial numbers of the names that are made here, and not sent.
    began: int = 0  # When the cell did, by the clock of `serials`.
    made: list[object] = field(default_factory=list)  # Keeps the adopted definitions alive.
    failure: Exception | None = None

    def __call__(self) -> None:
        if self.failure:  # To run it again would repeat what it did before it failed.
            raise self.failure.with_traceback(self._failed_at)
        runs[self.name] = self
        publish(self.name, self.file, self.names, self.pinned)
        with updates.running_cell(self.name, is_setup=self.setup):
            if self.setup:
                self._set_up()
            else:
                self._replay()
        for name, serial in self.own.items():
            receiver.held[name] = serial
            receiver.due.pop(name, None)

    def _set_up(self) -> None:
        """Run every statement of a `--setup` cell, and keep what it makes."""
        receiver.bind_with_all_they_read(self.reads)
        host.main_namespace.update(self.inputs)
        try:
            for statement in self.statements:
                _execute(statement)
        except Exception as error:
            if self.began >= receiver.forked_at:
                self.failure, self._failed_at = error, error.__traceback__
                receiver.held.update(dict.fromkeys(self.names, serials.UNBOUND))
                raise
            # Some things can be done once in a process, and a forked one has done them.
            self._warn(error, "It keeps what it inherited.")
        self._adopt(host.main_namespace)
        for name in self.names | self.inputs.keys():  # So that a later binding replaces them.
            receiver.held.setdefault(name, serials.UNBOUND)

    def _replay(self) -> None:
        """Run the cell's definitions, for the sake of their effects on libraries.

        What they do to the notebook's variables has been done once already, so they get scratch
        copies of those.
        """
        namespace = host.main_namespace
        with receiver.scratch():
            receiver.bind_with_all_they_read(self.reads)
            before = dict(namespace)
            for statement in self.statements:
                try:
                    _execute(statement)
                except Exception as error:
                    self._warn(error, "It uses a copy of the notebook's definition.")
            made = {n: v for n, v in namespace.items() if before.get(n, serials.MISSING) is not v}
            replaced = self._adopt(made)
            identity.unfilled.update(self.tokens[name] for name in made.keys() & self.tokens.keys())
            for name in made.keys() - self.own.keys() - {"__builtins__"}:
                if name in before:
                    namespace[name] = before[name]
                elif not isinstance(made[name], ModuleType):
                    del namespace[name]
        if replaced:
            receiver.after_delivery.append(gc.collect)  # Or `__subclasses__` would list both.

    def _adopt(self, made: dict[str, object]) -> bool:
        """Give the new definitions the notebook's tokens. Returns whether any replaced a class."""
        replaced = False
        for name, token in self.tokens.items():
            if identity.is_definition(made.get(name)):
                replaced |= isinstance(identity.find(token), type)
                identity.adopt(made[name], token)
                self.made.append(made[name])
        return replaced

    def _warn(self, error: Exception, consequence: str) -> None:
        cell = host.cell_numbers.get(self.statements[0].co_filename)
        text = f"A worker could not run cell {cell}: {one_line(error)}. {consequence}"
        journal.finding("cannot_cross", text, "make that cell safe to run in another process")

    # To this worker's own workers, a `Run` is a cell module: see `pickled_globals.CellModule`.

    @property
    def version(self) -> int:
        return id(self)

    def own_bindings(self) -> dict[str, int]:
        return {name: serials.serial(name) for name in self.own}

    def replayed_tokens(self) -> set[str]:
        return set() if self.setup else set(self.tokens.values())

    def step(self) -> tuple[Run, Reads]:
        reads = Reads(names=self.reads | self.tokens.keys())
        return replace(self, own=self.own_bindings(), began=0, made=[]), reads


def rebuild(statement: CodeType, name: str, version: int, reads: set[str]) -> object:
    """Make a value that cannot be copied, by running its assignment once for each version."""
    if _rebuilt.get(name, (None,))[0] != version:
        receiver.bind_with_all_they_read(reads - {name})
        made: dict[str, object] = {}
        try:
            _execute(statement, made)
        except NameError:
            raise
        except Exception as error:
            raise TransferError(
                f"{name} could not be made in the worker: {one_line(error)}"
            ) from None
        _rebuilt[name] = version, made[name]
        recipes[name] = Call(rebuild, statement, name, version, reads), Reads(names=reads)
    return _rebuilt[name][1]
