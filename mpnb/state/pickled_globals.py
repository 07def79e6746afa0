"""In the kernel: pickled globals, and the snapshots that say which of them workers should hold."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from mpnb.base.host import place
from mpnb.namespace import bytecode, scripts, serials
from mpnb.namespace.bytecode import Reads
from mpnb.serialize import blocks, inspection, paths
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Call
from mpnb.serialize.regions import Region
from mpnb.serialize.spans import LARGE
from mpnb.state.containers.packed import PackedContainer, tokens_for_workers
from mpnb.state.receiver import Bound, Contents, Label, Manifest, Pickle, Withheld

_keys = itertools.count(1)


class PickledGlobal:
    """The pickle of one global, step or other value, with what the sender knows about it."""

    def __init__(
        self,
        pickler: BasePickler,
        data: bytes,
        needs: set[PickledGlobal],
        definitions: dict[str, object],
        objects: list[object],
        containers: list[PackedContainer],
        borrowed: dict[str, object],
        submit: int,
    ) -> None:
        self.key = next(_keys)
        self.data, self.handles, self.size = data, pickler.handles, len(data) + pickler.size
        self._sent: Any = data
        if pickler.is_remote and len(data) >= LARGE:  # It then goes to each machine only once.
            region = Region(*blocks.write(data), len(data))
            self._sent, self.handles = region.stand_in(), [*self.handles, region]
        self.duplicates = pickler.lender.duplicates
        self.needs = needs  # The earlier pickles that it refers to.
        self.definitions = definitions  # The classes and functions that it holds, by token.
        self.round = submit
        self.reads, self.functions, self.classes = pickler.reads, pickler.functions, pickler.classes
        self.shares, self.kept = pickler.shares, pickler.kept
        self.bypasses_getstate = pickler.bypasses_getstate
        # The sender's own objects, kept so that later pickles can refer to them.
        self.root, self.objects, self.spans = pickler.root, objects, pickler.spans
        self.containers = containers
        self.borrowed = borrowed  # The own packages whose objects it holds, each with its state.
        # Either of these can show that its copies are fit for a later pickle to refer to.
        self.fingerprint: bytes | None = None
        self.clock = 0  # A binding with a lower serial number is older than this pickle.

    @cached_property
    def places(self) -> dict[int, int]:
        """Where each of its objects is in the receiver's list of them, by id."""
        return dict(zip(map(id, self.objects), itertools.count(), strict=False))

    @property
    def contents(self) -> Pickle:
        return Pickle(self._sent, self.handles)

    def label(self) -> Label:
        needs = tuple(pickled.key for pickled in self.needs)
        return Label(needs, tuple(self.definitions), tuple(self.reads.names))

    def is_unchanged(self) -> bool:
        return self.fingerprint is not None and self.fingerprint == inspection.fingerprint(
            self.root
        )


class Binding(NamedTuple):
    """How workers get one name. With no pickle and no refusal, they inherit it or must ask."""

    serial: int
    candidate: bool  # Named only in a string, so it may well not be needed.
    reads: Reads
    pickled: PickledGlobal | None = None
    refusal: str | None = None  # The text of the error, if the value cannot be sent.
    inherited: bool = False  # Workers have it already, as from a fork, or make it in a cell module.
    rebuilt: bool = False  # The pickle is no copy: it runs the code that made the value.
    shares: bool = False  # The value holds a lock, a queue or a shared value.


class GlobalsSnapshot:
    """Everything that a group's workers should hold at one moment. It never changes."""

    def __init__(
        self,
        steps: tuple[PickledGlobal, ...],
        bindings: dict[str, Binding],
        asks: bool,
        modules: object = None,
    ) -> None:
        self.steps, self.bindings, self.asks, self.modules = steps, bindings, asks, modules

    def with_bindings(self, more: dict[str, Binding]) -> GlobalsSnapshot:
        return GlobalsSnapshot(self.steps, self.bindings | more, self.asks, self.modules)

    @cached_property
    def pickles(self) -> dict[int, PickledGlobal]:
        """Every pickle that the steps and bindings rest on, by key."""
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
            bindings={name: Bound(b.serial, b.pickled.key) for name, b in bindings if b.pickled},
            labels={key: pickled.label() for key, pickled in self.pickles.items()},
            withheld={
                name: Withheld(b.serial, b.refusal)
                for name, b in bindings
                if b.serial and not (b.pickled or b.inherited)
            },
            asks=self.asks or any(b.refusal and not b.candidate for _, b in bindings),
            containers=tokens_for_workers(),
            hashes=any(scripts.bare(name) == "hash" for name, _ in bindings),
            modules=self.modules,
        )

    @cached_property
    def shares(self) -> bool:
        return any(binding.shares and not binding.candidate for binding in self.bindings.values())

    def small_pickles(self, since: GlobalsSnapshot | None) -> Contents:
        """Return the pickles to send along with the manifest, to a worker that has `since`."""
        had = since.pickles if since else {}
        new = {key: pickled.contents for key, pickled in self.pickles.items() if key not in had}
        return {key: each for key, each in new.items() if each.is_small}

    def rebound(self) -> list[str]:
        """Return the names whose values in the notebook are no longer those of this snapshot."""
        return [
            name
            for name, binding in self.bindings.items()
            if binding.serial and name[0] != "<" and not binding.candidate
            if serials.serial(name) != binding.serial
        ]


class Reference(NamedTuple):
    """Stands for a pickled global's object inside a later one."""

    pickled: PickledGlobal


class SentGlobals:
    """What one group of workers already has, for later pickles to refer to.

    `inherited` gives the bindings that they have without being sent them, as forked ones do.
    """

    def __init__(self, inherited: dict[str, int], *, dry: bool) -> None:
        self.inherited, self.dry = inherited, dry
        self.round = 0  # Goes up at each submit.
        self.by_key = weakref.WeakValueDictionary[int, PickledGlobal]()
        self.sources = weakref.WeakValueDictionary[bytes, PickledGlobal]()  # Of cells' texts.
        self.owners: dict[int, PickledGlobal] = {}  # Of the objects that have been pickled, by id.
        self.nested: dict[PackedContainer, PickledGlobal] = {}  # Their parts are not among those.
        self.definers: dict[str, PickledGlobal] = {}  # Of classes and functions, by token.
        self.with_memory: list[PickledGlobal] = []  # Those with spans, which later arrays may view.
        self.device_paths: list[str] = []  # Of the tensors in it that are not on the CPU.
        self.replayed: set[str] = set()  # The tokens of definitions that workers run themselves.
        self.follows_pickle = False  # As joblib's workers do, whose reference is loky and not fork.
        self.is_remote = False  # Whether the workers are on a cluster.

    def inherits(self, name: str) -> bool:
        """Whether workers have the name's present value without being sent it."""
        return self.inherited.get(name) == serials.serial(name)

    def inherited_name_of(self, value: object) -> str | None:
        names = (name for name in self.inherited if scripts.variables.get(name) is value)
        return next(filter(self.inherits, names), None)


class CellModule(Protocol):
    """What the sender needs of one `%%spawn_safe` cell. See `spawn_safe.cell_modules`."""

    name: str
    version: int
    setup: bool
    names: set[str]

    def own_bindings(self) -> dict[str, int]: ...

    def replayed_tokens(self) -> set[str]: ...

    def step(self) -> tuple[object, Reads]: ...


class CellModules(Protocol):
    """What the sender needs of `spawn_safe.cell_modules`, which it may not import."""

    def current(self) -> Sequence[CellModule]: ...

    def recipe(self, name: str, failure: paths.Failure) -> tuple[Call, Reads] | None: ...

    def without_uncopyable(
        self, definition: object, parts: dict[str, object]
    ) -> dict[str, object]: ...


def needed_by(name: str, functions: Sequence[FunctionType]) -> str | None:
    """Describe, for an error message, the first of these functions to read the global."""
    for function in functions:
        if name not in bytecode.reads_of_function(function).names:
            continue
        if line := bytecode.line_reading(function.__code__, scripts.bare(name)):
            return f"{function.__qualname__}, {place(function.__code__.co_filename, line)}"
    return None
