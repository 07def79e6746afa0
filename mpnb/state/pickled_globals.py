"""A parcel is one global, packed once. It refers to objects in earlier parcels and copies none."""

from __future__ import annotations

import itertools
from functools import cached_property
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb.base.host import place
from mpnb.namespace import bytecode, identity, scripts, serials
from mpnb.namespace.bytecode import Reads
from mpnb.serialize import inspection, memory, paths
from mpnb.serialize.os_handles import Call
from mpnb.serialize.pickler import Pickler, Route
from mpnb.spawn_safe import cell_modules
from mpnb.state.receiver import Label, Manifest, global_value, resolve
from mpnb.system import Handle

if TYPE_CHECKING:
    from mpnb.state.sender import GlobalsSender

_UNTRACKED = paths.ATOMS | {tuple, frozenset, type}
_keys = itertools.count(1)


class PickledGlobal:
    def __init__(self, pickler: GlobalPickler, data: bytes) -> None:
        self.key = next(_keys)
        self.data = data
        self.handles: list[Handle] = pickler.handles
        self.needs = pickler.needs
        self.reads, self.functions, self.classes = pickler.reads, pickler.functions, pickler.classes
        self.definitions = pickler.definitions
        self.shares, self.kept = pickler.shares, pickler.kept
        self.size = len(data) + pickler.size
        self.round = pickler.sender.round
        # The sender's own objects, kept so that later parcels can refer to them.
        self.root, self.objects, self.spans = (
            pickler.root,
            list(pickler.met.values()),
            pickler.spans,
        )
        self.fingerprint: bytes | None = None
        self.clock = 0

    @cached_property
    def places(self) -> dict[int, int]:
        """Where each of its objects is in the receiver's list of them, by id."""
        return dict(zip(map(id, self.objects), itertools.count(), strict=False))

    def label(self) -> Label:
        needs = tuple(pickled.key for pickled in self.needs)
        return Label(needs, tuple(self.definitions), tuple(self.reads.names))

    def is_unchanged(self) -> bool:
        return self.fingerprint is not None and self.fingerprint == inspection.fingerprint(
            self.root
        )


class Binding(NamedTuple):
    serial: int
    candidate: bool  # Named only in a string, so it may well not be needed.
    reads: Reads
    pickled: PickledGlobal | None = None
    refusal: str | None = None
    inherited: bool = False
    rebuilt: bool = False
    shares: bool = False


class GlobalsSnapshot:
    """Everything that a group's workers should hold at one moment. It never changes."""

    def __init__(
        self, steps: tuple[PickledGlobal, ...], bindings: dict[str, Binding], asks: bool
    ) -> None:
        self.steps, self.bindings, self.asks = steps, bindings, asks

    @cached_property
    def pickles(self) -> dict[int, PickledGlobal]:
        found: dict[int, PickledGlobal] = {}
        waiting = [*self.steps, *(b.pickled for b in self.bindings.values() if b.pickled)]
        while waiting:
            if (pickled := waiting.pop()).key not in found:
                found[pickled.key] = pickled
                waiting += pickled.needs
        return found

    @cached_property
    def manifest(self) -> Manifest:
        bindings = self.bindings.items()
        return Manifest(
            steps=[pickled.key for pickled in self.steps],
            bindings={name: (b.serial, b.pickled.key) for name, b in bindings if b.pickled},
            labels={key: pickled.label() for key, pickled in self.pickles.items()},
            withheld={
                name: (b.serial, b.refusal)
                for name, b in bindings
                if b.serial and not (b.pickled or b.inherited)
            },
            asks=self.asks or any(b.refusal and not b.candidate for _, b in bindings),
        )

    @cached_property
    def shares(self) -> bool:
        return any(binding.shares and not binding.candidate for binding in self.bindings.values())

    def rebound(self) -> list[str]:
        """The names whose values in the notebook are no longer the ones in this frame."""
        return [
            name
            for name, binding in self.bindings.items()
            if binding.serial and name[0] != "<" and not binding.candidate
            if serials.serial(name) != binding.serial
        ]


class Reference(NamedTuple):
    """Stands for a parcel's object inside a later parcel."""

    pickled: PickledGlobal


class GlobalPickler(Pickler):
    route, protocol = Route.STATE, 5
    _looked_into: Any = None

    def __init__(self, root: Any, name: Any, sender: GlobalsSender, serial: int) -> None:
        super().__init__(root, name)
        self.sender, self.serial = sender, serial
        self.dry, self._knows = sender.dry, sender.modules.may_know
        self._start_again()

    def _start_again(self) -> None:
        super()._start_again()
        self.met: dict[int, Any] = {}
        self.needs: set[PickledGlobal] = set()
        self.definitions: dict[str, Any] = {}
        self._stand_ins: dict[int, Call] = {}
        self._may_alias: dict[PickledGlobal, bool] = {}

    def _write(self, writer: Any) -> None:
        self._listing = False
        writer.dump(self.root)
        # Each is in the memo by now, so this costs the receiver only a list of references.
        self._listing = True
        writer.dump(list((self.met | self._stand_ins).values()))

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if self._listing or (kind in _UNTRACKED and not (kind is tuple and self._knows(id(value)))):
            return None
        if kind is Reference:
            self.needs.add(value.pickled)
            return value.pickled.key, None
        key = id(value)
        if (
            self._knows(key)
            and not identity.is_definition(value)
            and (call := self._stand_in(value))
        ):
            self.met[key] = value
            return (call,)
        if kind is tuple:
            return None
        if (pickled := self.sender.owners.get(key)) and self._can_alias(pickled):
            self.needs.add(pickled)
            return pickled.key, pickled.places[key]
        if kind is object and (name := self.sender.inherited_name_of(value)):
            return (Call(global_value, name),)
        if kind is dict and self._last is not self._looked_into and self._is_attributes(value):
            return None
        self.met[key] = value
        return None

    def _is_attributes(self, value: dict[Any, Any]) -> bool:
        """Pickle copies an instance's `__dict__`, so to list that would keep both in a worker."""
        self._looked_into = instance = self._last
        try:
            return object.__getattribute__(instance, "__dict__") is value
        except AttributeError:
            return False

    def _stand_in(self, value: Any) -> Call | None:
        if id(value) not in self._stand_ins:
            if not (call := self.sender.modules.stand_in(value, self.needs)):
                return None
            self._stand_ins[id(value)] = call
        return self._stand_ins[id(value)]

    def _reduce_definition(self, definition: Any, kind: type) -> Any:
        modules = self.sender.modules
        if modules.may_know(id(definition)):
            if call := modules.stand_in(definition, self.needs):
                return call.reduction
            if modules.goes_by_value(definition):
                return self.refer(definition) or self.by_value(definition, kind)
        return super()._reduce_definition(definition, kind)

    def _can_alias(self, pickled: PickledGlobal) -> bool:
        """Not if the worker's copy may be older than the binding that is being packed."""
        if pickled not in self._may_alias:
            self._may_alias[pickled] = (
                pickled.round == self.sender.round
                or self.serial < pickled.clock
                or pickled.is_unchanged()
            )
        return self._may_alias[pickled]

    def has_packed(self, value: Any) -> bool:
        return id(value) in self.met or id(value) in self.sender.owners

    def span_holding(self, start: int, end: int) -> memory.Span | None:
        for spans in [self.spans, *(pickled.spans for pickled in self.sender.with_memory)]:
            if span := spans.holding(start, end):
                return span
        return None

    def refer(self, definition: Any) -> Any:
        if named := identity.name_of(definition):
            top = named.partition(".")[0]
            self.reads.names.add(top)  # Plain pickle in the worker looks for it there.
        elif not isinstance(definition, type):
            return None
        token = identity.token_of(definition)
        if pickled := self.sender.definers.get(token):
            self.needs.add(pickled)
        elif not (named and self.sender.inherits(top)):
            self.definitions[token] = definition
            return None
        return resolve, (token, named)

    def copyable_parts(self, definition: Any, token: str | None, parts: Any) -> dict[str, Any]:
        if token in self.sender.replayed:
            return cell_modules.without_uncopyable(definition, parts)
        return parts  # type: ignore[no-any-return]


def needed_by(name: str, functions: list[FunctionType]) -> str | None:
    for function in functions:
        if name in scripts.reads_of(function).names and (
            line := bytecode.line_reading(function.__code__, scripts.bare(name))
        ):
            return f"{function.__qualname__}, {place(function.__code__.co_filename, line)}"
    return None
