"""In the kernel: keeps the bytes of long containers while the notebook has them unchanged."""

from __future__ import annotations

import collections
import functools
import marshal
import operator
import os
import pickle
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from mpnb.base import log, threads
from mpnb.serialize import blocks, dilled
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Call
from mpnb.serialize.spans import LARGE
from mpnb.state.containers import contents, unpacked
from mpnb.state.containers.contents import Survey, Watch
from mpnb.state.containers.unpacked import KeepContainers, Label, Stored
from mpnb.system import machine

DICT_LIKE = frozenset({collections.defaultdict, collections.Counter})
_PLAIN_FACTORIES = None, list, dict, set, int, float, str
_WORTH_KEEPING = 10_000  # Items, at any depth.
_BYTES_OF_ITEM, _BYTES_OF_CONTAINER = 80, 200
# The parts of the machine's memory that unpacked containers may go on taking, in one process.
_SHARE_OF_WORKER, _SHARE_OF_TEMPLATE = 1 / 32, 1 / 8

AskById = Callable[[dict[int, Any]], bool]


class PackedContainer:
    """A long container, its bytes, and the watches that tell whether those are still right."""

    def __init__(self, root: Any, survey: Survey, data: bytes) -> None:
        self.root, self.size, self._length = root, len(data), len(root)
        self._watches, self.places = survey.watches, survey.places
        count = len(survey.places) + sum(map(len, survey.tuples))
        footprint = len(data) + survey.count * _BYTES_OF_ITEM + count * _BYTES_OF_CONTAINER
        self.label = Label(os.urandom(8).hex(), survey.needs_pickle, footprint)
        # Whether it holds lists, dicts or sets, to which other globals may refer.
        self.is_nested = len(self.places) > (id(root) in self.places)
        self.data: Stored | bytes = data
        if len(data) >= LARGE:
            with log.ignoring(OSError, doing="sharing a container's bytes"):
                self.data = Stored(*blocks.write(data), len(data))
        # The watch has it too, in a list.
        self._own_references = 1 + (id(root) in self.places)

    def is_unchanged(self) -> bool:
        try:
            return all(map(Watch.is_unchanged, self._watches))
        except RuntimeError:  # Another thread is changing it.
            return False

    def is_wanted(self) -> bool:
        """Whether something else still holds the container, and its bytes may yet be of use.

        Lists and dicts have no weak references, so this counts references. What `getrefcount` adds
        depends on the version of Python, so that is measured on a list that has just one.
        """
        alone = SimpleNamespace(root=[])
        others = sys.getrefcount(self.root) - sys.getrefcount(alone.root) + 1 - self._own_references
        is_open = type(self.data) is not Stored or self.data.file.value >= 0  # Not after a fork.
        return others > 0 and is_open and len(self.root) == self._length

    def copy(self) -> object:
        """Return a copy of the container as it was when it was packed."""
        data = self.data.read() if isinstance(self.data, Stored) else self.data
        return unpacked.unpack(self.label, data)[0]

    def stand_ins(self, pickler: BasePickler) -> tuple[Call, Call]:
        """Return the calls that make the container in a worker, and `unpacked.take`'s list."""
        data = blocks.mapped(pickler, *self.data) if isinstance(self.data, Stored) else self.data
        parts = Call(unpacked.take, self.label, data)
        whole, kind = Call(operator.getitem, parts, -1), type(self.root)
        if kind is collections.defaultdict:
            return Call(kind, self.root.default_factory, whole), parts
        if kind is collections.Counter:
            return Call(kind, whole), parts
        return whole, parts


_packed: dict[int, PackedContainer] = blocks.packed_containers  # By id. The latest used is last.
_memory_limit = functools.cache(machine.memory_limit)


def _pack(root: object, survey: Survey) -> PackedContainer | None:
    """Write a container and the list of its mutable parts.

    Returns None if another thread changed it meanwhile, or if dill's bytes in it read globals.
    """
    dumps: Any = (
        functools.partial(pickle.dumps, protocol=5) if survey.needs_pickle else marshal.dumps
    )
    value = root, [watch.containers for watch in survey.watches]
    if type(root) in DICT_LIKE:
        items = survey.watches[0].items
        plain = dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
        value = plain, [[plain], *value[1][1:]]
    data = survey.at_one_moment(dumps, value) if threads.are_others_at_work() else dumps(value)
    return None if data is None or dilled.reads_in(data) else PackedContainer(root, survey, data)


def find_or_pack(root: object, are_free: AskById, are_any_known: AskById) -> PackedContainer | None:
    """Return the packed form of a container, using the earlier one if nothing has changed.

    Returns None for what is left to pickle: it is small, or not plain, or a part of it must become
    an object that workers get some other way. `are_free` is asked of the lists, dicts and sets in
    it, and `are_any_known` of its tuples.
    """
    factory = root.default_factory if type(root) is collections.defaultdict else None
    if not any(factory is plain for plain in _PLAIN_FACTORIES):  # It may hold the dict.
        return None
    found = _packed.pop(id(root), None)
    if found and found.is_wanted() and found.is_unchanged():
        _packed[id(root)] = found
        return found if not found.is_nested or are_free(found.places) else None
    del found
    # A thread may change a dict as it is read, and marshal takes no string of 2 GiB.
    with log.ignoring(RuntimeError, ValueError, doing="packing a long container"):
        survey = contents.survey(root)
        if not survey or survey.count < _WORTH_KEEPING or not are_free(survey.places):
            return None
        if survey.has_sets_of_text or any(map(are_any_known, survey.tuples)):
            return None
        if packed := _pack(root, survey):
            _packed[id(root)] = packed
        return packed
    return None


def release_unwanted() -> None:
    """Drop the containers that the notebook has let go of, or whose length shows a change."""
    # One may be all that holds another.
    while unwanted := [key for key, packed in _packed.copy().items() if not packed.is_wanted()]:
        for key in unwanted:
            _packed.pop(key, None)


def by_id() -> dict[int, PackedContainer]:
    return _packed.copy()


def _latest(share: float) -> list[PackedContainer]:
    """Return the containers last used that, once unpacked, fit in this share of the memory."""
    room = _memory_limit() * share if _packed else 0
    chosen = []
    for packed in reversed(_packed.copy().values()):
        if packed.label.footprint <= room:
            room -= packed.label.footprint
            chosen.append(packed)
    return chosen


def tokens_for_workers() -> frozenset[str]:
    """Return the tokens of the containers that a process should keep for its next worker."""
    return frozenset(packed.label.token for packed in _latest(_SHARE_OF_WORKER))


def keep_message_for(had: frozenset[str], *, unpacking: bool) -> KeepContainers | None:
    """Tell a warm process that may hold the tokens `had` what to keep. None if nothing is new.

    A template that is about to fork is `unpacking`: it is also sent the containers that it lacks.
    """
    release_unwanted()
    wanted = _latest(_SHARE_OF_TEMPLATE)
    new = []
    for packed in wanted if unpacking else ():
        if packed.label.token in had:
            continue
        if not packed.is_unchanged():
            _packed.pop(id(packed.root), None)
        elif machine.has_room_for(machine.Footprint(packed.label.footprint)):
            new.append((packed.label, packed.data))
    tokens = had & {packed.label.token for packed in wanted} | {label.token for label, _ in new}
    return KeepContainers(tokens, new) if tokens != had else None
