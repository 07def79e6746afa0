"""Describes, in the kernel, workers that start together and are given the same things."""

from __future__ import annotations

import collections
import functools
import itertools
import time
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType

from mpnb.base.host import host
from mpnb.namespace import serials
from mpnb.serialize import paths
from mpnb.spawn_safe import cell_modules
from mpnb.state.payloads import transfer_error
from mpnb.state.pickled_globals import GlobalsSnapshot, Reference
from mpnb.state.sender import GlobalsSender
from mpnb.system import machine

TITLES = {
    "process": "Process", "pool": "Pool", "executor": "Executor", "loader": "DataLoader",
    "rank": "Launch", "helper": "Manager",
}  # fmt: skip
# The next number for each kind's titles, as in "Pool 3". They are never reset.
_numbers: dict[str, itertools.count[int]] = collections.defaultdict(lambda: itertools.count(1))


def _code_of(function: object) -> object:
    """Return a key that is equal for the same initializer, though its cell has been run again."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, FunctionType | MethodType) and hasattr(function, "__code__"):
        return function.__code__
    named = function if isinstance(function, type | BuiltinFunctionType) else type(function)
    return named.__module__, named.__qualname__


class Group:
    """The workers of one pool, executor, loader or launch, or a single process or manager."""

    def __init__(self, kind: str, size: int, method: str, title: str | None = None) -> None:
        self.kind, self.size, self.method = kind, size, method
        self.title = title or f"{TITLES[kind]} {next(_numbers[kind])}"
        self.forked = method == "fork"
        self.lasting = kind in ("pool", "executor")  # Its workers get tasks from later cells too.
        self.origin = host.origin
        # The globals that its workers start with.
        self.first_snapshot: GlobalsSnapshot | None = None
        self.out_of_memory_kills = machine.out_of_memory_kills()
        self.sharing_cores = size if kind in ("pool", "executor", "rank") else 1
        self.started = 0  # How many of its workers have been started.
        self.follows_pickle = False
        self.is_remote = False  # Its workers are on a cluster.
        self.is_unlimited = False  # No size was asked for, so on a cluster it takes all there is.
        self.is_manager = self.is_background_cell = False
        self.on_fetch: Callable[[list[str]], object] | None = None  # Given the globals asked for.
        # If False, its workers import only the libraries that they meet.
        self.needs_libraries = True
        self.made_at = time.monotonic()
        self._initializers: tuple[object, ...] = ()
        self._sender: GlobalsSender | None = None
        self._ready = 0

    @property
    def sender(self) -> GlobalsSender:
        """The object that pickles globals for these workers. It is made on first use."""
        if self._sender is None:
            sender = GlobalsSender(
                cell_modules, serials.stamp_all() if self.forked else None, lasting=self.lasting
            )
            sender.follows_pickle, sender.is_remote = self.follows_pickle, self.is_remote
            sender.imports_libraries = self.needs_libraries
            sender.prepare(forked=self.forked, runs_cell_modules=self.kind != "helper")
            self._sender = sender
        return self._sender

    def has_sent(self, name: str) -> bool:
        """Whether it is settled what the workers get for this global."""
        binding = self.sender.bindings.get(name)
        return bool(binding and (binding.pickled or not binding.candidate))

    def changed_in_place(self, names: list[str]) -> list[str]:
        """Return those of these globals that were changed in place after the workers got them."""
        return self._sender.changed_in_place(names) if self._sender else []

    def rebound_since_start(self, names: list[str]) -> list[str]:
        """Return those of these globals that have been assigned since the workers started."""
        if not (self._sender and self.first_snapshot):
            return []
        sent = {name: binding.serial for name, binding in self.first_snapshot.bindings.items()}
        had = self._sender.inherited | sent
        current = filter(serials.is_user_name, names)
        return [name for name in current if name in had and had[name] != serials.serial(name)]

    def note_initializers(self, *functions: object) -> None:
        """Record what the workers run first. It may set state in C, which no reset can put back."""
        self._initializers = tuple(map(_code_of, filter(callable, functions)))

    @property
    def initializers(self) -> tuple[object, ...]:
        """A key that is equal for two groups whose workers can take turns in one process."""
        setups = (module for module in cell_modules.current() if module.setup)
        return *self._initializers, *(m.version for m in setups if self.kind != "helper")

    def share(self, value: object, name: paths.Naming) -> object:
        """Pickle a value once for all the workers. Return what stands for it in their arguments."""
        if self.forked or type(value) in paths.ATOMS:
            return value
        try:
            return Reference(self.sender.add(value, name, hands_over=self.kind != "rank"))
        except paths.Refused as refused:
            raise transfer_error(refused) from None

    def note_ready(self) -> None:
        """Count a ready worker. After the last, free the pickles, unless the group is `lasting`."""
        self._ready += 1
        if not self.lasting and self._ready >= self.size and self._sender:
            self._sender = self._sender.successor()

    def release(self) -> None:
        self._sender = self.first_snapshot = None
