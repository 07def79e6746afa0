"""Notices that a value has been changed in place since living workers got their copy of it."""

from __future__ import annotations

import contextlib
import gc
import pickle
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb.base import log
from mpnb.base.host import Origin, host
from mpnb.namespace import scripts
from mpnb.serialize import inspection, memory, object_arrays
from mpnb.serialize.base_pickler import TooLarge
from mpnb.serialize.blocks import Copies, Copy
from mpnb.serialize.iterative import IterativePickler
from mpnb.state.containers import digests, packed
from mpnb.state.containers.packed import PackedContainer
from mpnb.system import Handle

if TYPE_CHECKING:
    from torch import Tensor

_BURST, _SHARE = 0.02, 0.05  # Seconds that comparing may take at once, and its share of the time.
_PIECES, _PIECE = 64, 1024  # Of a block that is only sampled: how many, and how many bytes in each.


class _Block(NamedTuple):
    """The bytes of a large array, tensor or buffer."""

    owner: Any
    address: int | None  # None if they are not in one piece.
    size: int

    def checksum(self, *, sampled: bool = False) -> int:
        if sampled:
            starts = range(0, self.size - _PIECE, self.size // _PIECES) if self.address else ()
            return zlib.crc32(
                b"".join(memory.bytes_at((self.address or 0) + n, _PIECE) for n in starts)
            )
        if self.address is not None:
            return zlib.crc32(memory.bytes_at(self.address, self.size))
        is_buffer = type(self.owner) is pickle.PickleBuffer
        return zlib.crc32(self.owner.raw() if is_buffer else self.owner.tobytes())


class _Blocks(dict[Any, tuple[int, _Block]]):
    def number(self, block: _Block) -> int:
        key = (block.address, block.size) if block.address else id(block.owner)
        return self.setdefault(key, (len(self), block))[0]

    def keeps_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if (size := buffer.raw().nbytes) > inspection.SMALL:
            self.number(_Block(buffer, None, size))
        return size <= inspection.SMALL


def _state_of_function(function: FunctionType) -> list[object]:
    """A library's may keep caches, which change no answer."""
    namespace = function.__globals__
    if namespace is not host.main_namespace and not scripts.of_namespace(namespace):
        return []
    cells = gc.get_referents(*function.__closure__ or ())  # An empty one has none.
    defaults = function.__defaults__, function.__kwdefaults__
    return [hash(function.__code__), defaults, vars(function), cells]


# What can change in objects whose pickles do not show it, by the id of their type.
_STATE_OF: dict[int, Callable[[Any], list[object]]] = {
    id(FunctionType): _state_of_function,
    id(ContextVar): lambda variable: [variable.get(None)],
    id(threading.local): lambda local: [vars(local)],
    id(classmethod): lambda method: [method.__func__],
    id(staticmethod): lambda method: [method.__func__],
    id(property): lambda attribute: [attribute.fget],
}


class _Containers:
    """Those of some packed containers that a value holds, and that are as they were packed."""

    def __init__(
        self,
        among: dict[int, PackedContainer],
        arrays: list[object_arrays.Items],
        unchanged: Iterable[PackedContainer] = (),
    ) -> None:
        """`arrays` are the items of arrays of objects, which are packed as tuples."""
        self.arrays, self.arrays_found = arrays, list[object_arrays.Items]()
        self.among, self.found = among, dict[int, PackedContainer]()
        self._unchanged = set(unchanged)

    def persistent_id(self, value: object) -> int | None:
        if (key := id(value)) in self.among and key not in self.found:
            if self.among[key] not in self._unchanged and _has_changed(self.among[key]):
                del self.among[key]
            else:
                self.found[key] = self.among[key]
        return key if key in self.found else None


def _has_changed(container: PackedContainer) -> bool:
    """Not if its items were only replaced with equal ones."""
    if container.is_unchanged():
        return False
    now = dict(container.root) if isinstance(container.root, dict) else container.root
    return _outline(now, None) != _outline(container.copy(), None)


class _Outliner(inspection.Fingerprinter):
    """Lists large blocks of memory, passes over packed containers, and digests the rest."""

    def __init__(self, limit: int | None, containers: _Containers | None) -> None:
        self.digest, self.blocks = inspection.Digest(limit), _Blocks()
        self._containers = containers if containers and containers.among else None
        # No method of this pickler's, as that cycle would keep the value alive.
        super().__init__(self.digest, 5, buffer_callback=self.blocks.keeps_in_band)
        self.fast = limit is not None  # With no limit, only a memo ends a cycle.
        if self._containers:
            self.persistent_id = self._containers.persistent_id  # type: ignore[method-assign]

    def reducer_override(self, value: Any) -> Any:
        if (state_of := _STATE_OF.get(id(type(value)))) and id(value) not in self.seen:
            self.seen[id(value)] = value
            return list, (state_of(value),)
        return super().reducer_override(value)

    def dump_deep(self, value: object) -> None:
        writer: Any = IterativePickler(self.digest, 5, buffer_callback=self.blocks.keeps_in_band)
        writer.reducer_override = self.reducer_override
        if self._containers:
            writer.persistent_id = self._containers.persistent_id
        writer.dump(value)

    def objects(self, array: Any) -> Any:
        if self._containers and (found := object_arrays.find(array, self._containers.arrays)):
            self._containers.arrays_found.append(found)
            return list, ((array.shape, found.items),)
        return super().objects(array)

    def large_memory(self, storage: Any, address: int, value: Any) -> Any:
        if storage is not None:
            block = _Block(storage, storage.data_ptr(), storage.nbytes())
        else:
            block = _Block(value, address if value.flags.forc else None, value.nbytes)
        return list, ((tuple(value.shape), str(value.dtype), self.blocks.number(block)),)

    def unreadable_tensor(self, tensor: Tensor) -> Any:
        """torch counts the operations that change it in place."""
        return str, (0 if tensor.is_inference() else tensor._version,)


def _outline(
    value: object, limit: int | None, containers: _Containers | None = None
) -> tuple[bytes, list[_Block]] | None:
    outliner = _Outliner(limit, containers)
    with log.ignoring(Exception, doing="comparing a global"), contextlib.suppress(TooLarge):
        if not (limit or (containers and containers.persistent_id(value))):
            value = digests.of_rows(value) or value
        try:
            outliner.dump(value)
        except RecursionError:
            if limit:
                return None
            outliner = _Outliner(limit, containers)
            outliner.dump_deep(value)
        return outliner.digest.hash.digest(), [block for _, block in outliner.blocks.values()]
    return None


def _sample(value: Any) -> tuple[bytes, list[int]]:
    """A digest of its length and its first bytes, and checksums of pieces of its large blocks."""
    outliner = _Outliner(inspection.SMALL, None)
    with log.ignoring(Exception, TooLarge, doing="sampling a global"):
        outliner.dump([len(value) if type(value) in (list, dict, set) else 0, value])
    blocks = (block for _, block in outliner.blocks.values())
    return outliner.digest.hash.digest(), [block.checksum(sampled=True) for block in blocks]


class SentValue:
    """What a value held, in a form that keeps none of it alive but its packed containers.

    `lent` are the handles that it was packed with. A block or a container that was packed for the
    workers is compared with that copy, which makes taking the snapshot almost free. A large value
    that is `sampled` is hardly read, and so a small change to it may be missed.
    """

    def __init__(
        self,
        value: object,
        lent: Iterable[Handle] = (),
        just_packed: Iterable[PackedContainer] = (),
        *,
        sampled: bool = False,
    ) -> None:
        self._limit: int | None = inspection.SMALL
        self._containers: dict[int, PackedContainer] = {}
        self._arrays: list[object_arrays.Items] = []
        self._compared_in: Origin | None = None
        self._taken_in: Origin | None = host.origin
        outline = _outline(value, self._limit)
        self._sample = _sample(value) if sampled and (outline is None or outline[1]) else None
        if self._sample:
            return
        if outline is None:
            containers = _Containers(packed.by_id(), object_arrays.known(), just_packed)
            self._limit, outline = None, _outline(value, None, containers)
            self._containers, self._arrays = containers.found, containers.arrays_found
        self._is_quick = bool(self._limit) and type(value) is not FunctionType
        self._digest = outline[0] if outline else None
        blocks = outline[1] if outline else []
        copies = Copies(lent if blocks else ())
        self._blocks = [
            (block.address and copies.of(block.address, block.size)) or block.checksum()
            for block in blocks
        ]

    def differs(self, value: object, *, thorough: bool = True) -> bool:
        """Unless it is `thorough`, this looks only at what is quick to compare."""
        if self._sample:
            return thorough and _sample(value) != self._sample
        if self._digest is None or not (thorough or self._is_quick):
            return False
        outline = _outline(value, self._limit, _Containers(dict(self._containers), self._arrays))
        if outline is None or outline[0] != self._digest:
            return True
        return thorough and not all(map(_is_same, self._blocks, outline[1]))

    def take_turn(self, *, idle: bool) -> bool:
        """Whether to be thorough now, which is once in a cell.

        In the cell that sent the value, that waits until the workers have finished some work:
        a loop updates a value between rounds, and not between the submits of one round.
        """
        if self._compared_in is host.origin or (self._taken_in is host.origin and not idle):
            return False
        self._compared_in, self._taken_in = host.origin, None
        return True


def _is_same(old: Copy | int, block: _Block) -> bool:
    if isinstance(old, int):
        return old == block.checksum()
    if block.address is None:
        return zlib.crc32(memory.bytes_at(old.address, old.size)) == block.checksum()
    return old.size == block.size and old.equals(block.address)


class StalenessCheck:
    """The snapshots of one group of workers, by name."""

    def __init__(self) -> None:
        self.sent_values: dict[str, SentValue] = {}
        self._rest_until = 0.0

    def changed(self, values: dict[str, Any], *, idle: bool, since: float) -> list[str]:
        """`since` is when the caller began to gather the values, which counts as comparing."""
        found, excused = [], 0.0
        for name, value in values.items():
            if sent_value := self.sent_values.get(name):
                thorough, began = sent_value.take_turn(idle=idle), time.perf_counter()
                if thorough or since >= self._rest_until:
                    found += [name] * sent_value.differs(value, thorough=thorough)
                    excused += thorough * (time.perf_counter() - began)
        spent = time.perf_counter() - since - excused
        self._rest_until = max(self._rest_until, since - _BURST / _SHARE) + spent / _SHARE
        return found

    @property
    def is_resting(self) -> bool:
        """So that a flood of submits is not slowed by comparing."""
        return time.perf_counter() < self._rest_until

    def wake(self) -> None:
        self._rest_until = 0.0
