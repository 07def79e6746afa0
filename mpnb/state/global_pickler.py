"""In the kernel: pickles one global, with references to the objects that workers already have.

Plain pickle keeps two references to one object together only inside one pickle. Globals are pickled
one by one, so this pickler writes a second pickle after the value: the list of the objects in it. A
later global that holds one of those objects refers to its place in that list.

References are pickle's persistent ids, which `receiver._Unpickler` reads:

    (key, None)           the value of an earlier pickle
    (key, index)          an object in its list
    (key, index, place)   a list, dict or set inside one of its long containers
    (call,)               a stand-in: a `Call` that finds or makes the object as it is unpickled
    bytes                 a string that is to be interned
"""

from __future__ import annotations

import builtins
import functools
import itertools
import marshal
import operator
import sys
from types import BuiltinFunctionType, ModuleType
from typing import Any

from mpnb.base import threads
from mpnb.namespace import identity
from mpnb.namespace.bytecode import Source
from mpnb.serialize import paths, sets
from mpnb.serialize.base_pickler import Route
from mpnb.serialize.calls import Call, Reduction
from mpnb.serialize.iterative import ChangedMeanwhile, IterativePickler
from mpnb.serialize.pickler import Pickler, Writer
from mpnb.serialize.spans import Span
from mpnb.state.containers.contents import CONTAINERS, LONG, MUTABLE
from mpnb.state.containers.packed import DICT_LIKE, PackedContainer, find_or_pack
from mpnb.state.modules import accessors
from mpnb.state.modules.sender import ModulesSender
from mpnb.state.modules.updates import Values
from mpnb.state.pickled_globals import CellModules, PickledGlobal, Reference, SentGlobals
from mpnb.state.receiver import global_value, resolve

_UNTRACKED = paths.ATOMS | {type}
_MARKERS = {object, getattr(builtins, "sentinel", object)}  # They are nothing but an identity.
_MAY_BE_LONG = CONTAINERS | DICT_LIKE
_PICKLED_BY_NAME = {"torch.dtype", "mpnb.state.modules.accessors.Accessor"}
_MOST_NESTED = 16  # Each later list, dict and set is looked for in every one of them.
_WORTH_WATCHING = 16  # Items. A shorter container is not checked for another thread's changes.
_INTERNED_AT_MOST = 64  # Characters.


def _has_same_items(now: Any, then: Any) -> bool:
    """Whether a container still holds what its copy `then` does.

    The C pickler skips items, in silence, if one is removed and another added as it works.
    """
    now = now.copy()
    if type(now) is set:
        return bool(now == then)
    views = [(now, then), (now.values(), then.values())] if type(now) is dict else [(now, then)]
    return len(now) == len(then) and all(all(map(operator.is_, *pair)) for pair in views)


def _is_found_by_name(value: Any) -> bool:
    """Whether a worker finds this very object without the earlier pickle that happens to have it.

    To refer to that pickle would tie this one to it. But it may fail to load, or may need this one
    in a `__setstate__`.
    """
    kind = type(value)
    if kind is ModuleType:
        name = accessors.module_dict(value).get("__name__", "")
        return identity.is_importable_module(name) and sys.modules[name] is value
    if kind is BuiltinFunctionType:
        owner = value.__self__
        return type(owner) in (ModuleType, type) and vars(owner).get(value.__name__) is value
    if identity.is_definition(value):
        return identity.is_importable(value)
    return not _PICKLED_BY_NAME.isdisjoint(accessors.names_of(kind))


class GlobalPickler(Pickler):
    """The pickler for what workers keep. Unlike a task's, it shares objects between pickles."""

    route, protocol = Route.STATE, 5
    _looked_into: object = None  # The last instance whose `__dict__` was looked for.
    _users_sets: set[int] | None = None

    def __init__(
        self,
        root: object,
        name: paths.Naming,
        serial: int,
        sent: SentGlobals,
        modules: ModulesSender,
        cell_modules: CellModules,
    ) -> None:
        super().__init__(root, name)
        self.serial, self.sent = serial, sent
        self._modules, self._cell_modules = modules, cell_modules
        self.dry, self.follows_pickle = sent.dry, sent.follows_pickle
        self.is_remote = sent.is_remote
        self._knows = modules.references.may_know  # Whether an id may be of an import's object.
        self.is_update = type(root) is Values
        self._start_again()

    def pack_global(self) -> PickledGlobal:
        data = self.pack()
        objects, containers = list(self.met.values()), list(self._containers.values())
        parts = self.needs, self.definitions, objects, containers, self.borrowed
        return PickledGlobal(self, data, *parts, self.sent.round)

    def note_device_tensor(self, path: str) -> None:
        self.sent.device_paths.append(path)

    def _start_again(self) -> None:
        super()._start_again()
        self.met: dict[int, object] = {}  # The objects that later pickles may refer to, by id.
        self.needs: set[PickledGlobal] = set()
        self.definitions: dict[str, object] = {}
        self.borrowed: dict[str, object] = {}
        self._stand_ins: dict[int, Call] = {}
        self._containers: dict[int, PackedContainer] = {}
        self._nested: list[PackedContainer] = []
        self._interned: dict[str, bytes] = {}
        self._may_alias: dict[PickledGlobal, bool] = {}
        self._watched: list[tuple[object, object]] | None = None  # Containers, each with a copy.

    def _write(self, writer: Writer) -> None:
        """Write the value, and then the list of the objects in it."""
        self._listing = False
        if not isinstance(writer, IterativePickler) and threads.are_others_at_work():
            self._watched = []
        writer.dump(self.root)
        if self._watched and not all(itertools.starmap(_has_same_items, self._watched)):
            raise ChangedMeanwhile
        self._watched = None
        # Each is in the memo by now, so this costs the receiver only a list of references.
        self._listing = True
        writer.dump(list((self.met | self._stand_ins).values()))

    def persistent_id(self, value: Any) -> tuple[object, ...] | bytes | None:
        """Return a reference to write in the value's place, or None to have it pickled.

        Pickle calls this for every object, so it is one function, with the cheapest tests first.
        """
        kind = type(value)
        if kind is str and self.is_update and not self._listing:
            return self._as_interned(value)
        if kind in _UNTRACKED or self._listing:
            return None
        if kind is Source:
            kind, value = Reference, self.once(value, functools.partial(self._refer_to, value))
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
        is_ordered_set = kind in sets.SETS and self._keeps_order(value)
        if (kind is tuple or kind is frozenset) and len(value) < LONG and not is_ordered_set:
            return None
        if (
            (pickled := self.sent.owners.get(key))
            and self._can_alias(pickled)
            and not (key in self.met or _is_found_by_name(value))
        ):
            self.needs.add(pickled)
            return pickled.key, pickled.places[key]
        if (self._nested or self.sent.nested) and kind in MUTABLE and (part := self._part(key)):
            return part
        if is_ordered_set:
            self.met[key] = value
            if key not in self._stand_ins:
                self._stand_ins[key] = sets.stand_in(value)
            return (self._stand_ins[key],)
        if kind in _MARKERS and (name := self.sent.inherited_name_of(value)):
            return (Call(global_value, name),)
        if kind is dict and self._last is not self._looked_into and self._is_attributes(value):
            return None
        if kind in _MAY_BE_LONG:
            if len(value) >= LONG and (call := self._long_container(value)):
                return (call,)
            if self._watched is not None and kind in MUTABLE and key not in self.met:
                self._watch(value)
        self.met[key] = value
        return None

    def _refer_to(self, source: Source) -> Reference:
        """Refer to a cell's text. It has a pickle to itself, so that it ties no others together."""
        data = marshal.dumps(tuple(source))
        if not (pickled := self.sent.sources.get(data)):
            root = Call(marshal.loads, data)
            pickler = GlobalPickler(root, "", 0, self.sent, self._modules, self._cell_modules)
            pickled = self.sent.sources[data] = pickler.pack_global()
            self.sent.by_key[pickled.key] = pickled
        return Reference(pickled)

    def _keeps_order(self, value: object) -> bool:
        """Whether a set must be rebuilt so that it iterates in the same order in a worker."""
        if self.follows_pickle or not sets.has_own_order(value):
            return False
        if self._users_sets is None:
            self._users_sets = sets.held_by_the_user(self.root)
        return id(value) in self._users_sets

    def _long_container(self, value: object) -> Call | None:
        """Return the stand-in for a long container that is packed apart. None if it is not."""
        key = id(value)
        if key not in self.met and not (self.dry or self.limit):
            packed = find_or_pack(value, self._are_unmet, self._modules.references.may_know_any)
            if not packed:
                return None
            self._containers[key], self.met[key] = packed, value
            self._stand_ins[key], parts = packed.stand_ins(self)
            if packed.is_nested:
                self._nested.append(packed)
                self.met[id(packed)], self._stand_ins[id(packed)] = packed, parts
        return self._stand_ins[key] if key in self._containers else None

    def _are_unmet(self, places: dict[int, int]) -> bool:
        """Whether workers get the containers of these ids in no other way."""
        if len(places) > 1 and len(self._nested) + len(self.sent.nested) >= _MOST_NESTED:
            return False
        others = [packed.places for packed in (*self._nested, *self.sent.nested)]
        tables: list[dict[int, Any]] = [self.met, self.sent.owners, *others]
        are_new = all(places.keys().isdisjoint(table.keys()) for table in tables)
        return are_new and not self._modules.references.may_know_any(places)

    def _part(self, key: int) -> tuple[object, ...] | None:
        """Return a reference to the list, dict or set of this id, if a long container holds it."""
        for packed in self._nested:
            if key in packed.places and key != id(packed.root):
                return (Call(operator.getitem, self._stand_ins[id(packed)], packed.places[key]),)
        for packed, pickled in self.sent.nested.items():
            if key in packed.places and self._can_alias(pickled):
                self.needs.add(pickled)
                return pickled.key, pickled.places[id(packed)], packed.places[key]
        return None

    def _as_interned(self, text: str) -> bytes | None:
        """Return the reference for a short string that is interned here, so it is in workers too.

        A module's code may compare such a string with its own constant by `is`.
        """
        if not 1 < len(text) <= _INTERNED_AT_MOST or sys.intern(text[:1] + text[1:]) is not text:
            return None
        if text not in self._interned:
            self._interned[text] = text.encode(errors="surrogatepass")
        return self._interned[text]

    def _watch(self, container: Any) -> None:
        """Copy a container, so that `_write` can tell whether another thread has changed it."""
        if self._watched is not None and len(container) >= _WORTH_WATCHING:
            self._watched.append((container, container.copy()))

    def _is_attributes(self, value: dict[object, object]) -> bool:
        """Whether a dict is the `__dict__` of the instance that is being pickled.

        Pickle copies an instance's `__dict__`, so to list that would keep both in a worker.
        """
        self._looked_into = instance = self._last
        try:
            return object.__getattribute__(instance, "__dict__") is value
        except AttributeError:
            return False

    def _stand_in(self, value: object) -> Call | None:
        """Return the call that finds a worker's own version of an import's object, made once."""
        if id(value) not in self._stand_ins:
            if not (call := self._stand_in_for(value)):
                return None
            self._stand_ins[id(value)] = call
        return self._stand_ins[id(value)]

    def _stand_in_for(self, value: object) -> Call | None:
        self._modules.reach(self.reads.packages)  # What it has met so far.
        return self._modules.stand_in(value, self.borrowed)

    def _reduce_definition(self, definition: object, kind: type) -> Reduction:
        if self._knows(id(definition)) and (call := self._stand_in_for(definition)):
            return call.reduction
        if self._modules.references.is_made_by_the_update(definition):
            return self.refer(definition) or self.by_value(definition, kind)
        return super()._reduce_definition(definition, kind)

    def _can_alias(self, pickled: PickledGlobal) -> bool:
        """Whether this pickle may refer to the objects of an earlier one.

        It may not if the worker's copy could be older than the binding that is being packed.
        """
        if pickled not in self._may_alias:
            self._may_alias[pickled] = (
                pickled.round == self.sent.round
                or self.serial < pickled.clock
                or pickled.is_unchanged()
            )
        return self._may_alias[pickled]

    def has_packed(self, value: object) -> bool:
        return id(value) in self.met or id(value) in self.sent.owners

    def span_holding(self, start: int, end: int) -> Span | None:
        for spans in [self.spans, *(pickled.spans for pickled in self.sent.with_memory)]:
            if span := spans.holding(start, end):
                return span
        return None

    def refer(self, definition: object) -> Reduction | None:
        """Refer to a definition that workers have. None means that this pickle is to hold it."""
        if named := identity.name_of(definition):
            top = named.partition(".")[0]
            self.reads.names.add(top)  # Plain pickle in the worker looks for it there.
        elif not isinstance(definition, type):
            return None
        token = identity.token_of(definition)
        if pickled := self.sent.definers.get(token):
            self.needs.add(pickled)
        elif not (named and self.sent.inherits(top)):
            self.definitions[token] = definition
            return None
        return resolve, (token, named)

    def copyable_parts(
        self, definition: object, token: str | None, parts: Any
    ) -> dict[str, object]:
        """Leave out what cannot be copied of a definition that workers run for themselves."""
        if token in self.sent.replayed:
            return self._cell_modules.without_uncopyable(definition, parts)
        return parts  # type: ignore[no-any-return]
