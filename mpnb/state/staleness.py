"""In the kernel: notices that a value has been changed in place since workers got their copy.

Serial numbers show only that a name was rebound, and a plain fingerprint gives up on a large value.
So a `SentValue` splits a value into three parts, and compares each in the cheapest way:

    large arrays, tensors, buffers   with the copy that workers were sent, or else by checksum
    packed containers                by the identity of their items
    all the rest                     by a digest of its pickle

`StalenessCheck` rations the time that this takes, since it is spent at each submit.
"""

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

_BURST = 0.02  # The seconds that comparing may take at once.
_SHARE = 0.05  # Its share of the time in the long run.
_PIECES, _PIECE = 64, 1024  # Of a block that is only sampled: how many, and how many bytes in each.


class _Block(NamedTuple):
    """The bytes of a large array, tensor or buffer."""

    owner: Any
    address: int | None  # None if they are not in one piece.
    size: int

    def checksum(self, *, sampled: bool = False) -> int:
        if sampled:
            starts = range(0, self.size - _PIECE, self.size // _PIECES) if self.address else ()
            pieces = (memory.bytes_at((self.address or 0) + start, _PIECE) for start in starts)
            return zlib.crc32(b"".join(pieces))
        if self.address is not None:
            return zlib.crc32(memory.bytes_at(self.address, self.size))
        is_buffer = type(self.owner) is pickle.PickleBuffer
        return zlib.crc32(self.owner.raw() if is_buffer else self.owner.tobytes())


class _Blocks(dict[Any, tuple[int, _Block]]):
    """The large blocks in one value, each listed once, and numbered in the order met."""

    def number(self, block: _Block) -> int:
        key = (block.address, block.size) if block.address else id(block.owner)
        return self.setdefault(key, (len(self), block))[0]

    def keeps_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """Serve as pickle's `buffer_callback`: digest a small buffer, and list a large one."""
        if (size := buffer.raw().nbytes) > inspection.SMALL:
            self.number(_Block(buffer, None, size))
        return size <= inspection.SMALL


def _state_of_function(function: FunctionType) -> list[object]:
    """Return what can change in a function of the notebook's or of a script's.

    A library's function gives nothing: it may keep caches, which change no answer.
    """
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
    """Finds the packed containers in a value that are unchanged, so that a digest can skip them."""

    def __init__(
        self,
        among: dict[int, PackedContainer],
        arrays: list[object_arrays.Items],
        unchanged: Iterable[PackedContainer] = (),
    ) -> None:
        """Look for those in `among`, taking on trust that the `unchanged` ones are.

        `arrays` are the items of arrays of objects, which are packed as tuples.
        """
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
    """Whether a container differs from its packed copy. Equal items count as the same."""
    if container.is_unchanged():
        return False
    now = dict(container.root) if isinstance(container.root, dict) else container.root
    return _digest_of(now, None) != _digest_of(container.copy(), None)


class _Digester(inspection.Fingerprinter):
    """A fingerprinter for any size: it lists large blocks, and passes over packed containers."""

    def __init__(self, limit: int | None, containers: _Containers | None) -> None:
        self.digest, self.blocks = inspection.Digest(limit), _Blocks()
        self._containers = containers if containers and containers.among else None
        # No method of this pickler's, as that cycle would keep the value alive.
        super().__init__(self.digest, 5, buffer_callback=self.blocks.keeps_in_band)
        self.fast = limit is not None  # With no limit, only a memo ends a cycle.
        if self._containers:
            self.persistent_id = self._containers.persistent_id  # type: ignore[method-assign]

    def reducer_override(self, value: object) -> Any:
        if (state_of := _STATE_OF.get(id(type(value)))) and id(value) not in self.seen:
            self.seen[id(value)] = value
            return list, (state_of(value),)
        return super().reducer_override(value)

    def dump_deep(self, value: object) -> None:
        """Digest a value that is nested too deeply for the C pickler."""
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
        """Digest a tensor by torch's count of the operations that have changed it in place."""
        return str, (0 if tensor.is_inference() else tensor._version,)


def _digest_of(
    value: object, limit: int | None, containers: _Containers | None = None
) -> tuple[bytes, list[_Block]] | None:
    """Return a value's digest and its large blocks. None if it fails, or exceeds `limit` bytes."""
    digester = _Digester(limit, containers)
    with log.ignoring(Exception, doing="comparing a global"), contextlib.suppress(TooLarge):
        if not (limit or (containers and containers.persistent_id(value))):
            value = digests.of_rows(value) or value
        try:
            digester.dump(value)
        except RecursionError:
            if limit:
                return None
            digester = _Digester(limit, containers)
            digester.dump_deep(value)
        return digester.digest.hash.digest(), [block for _, block in digester.blocks.values()]
    return None


def _sample(value: Any) -> tuple[bytes, list[int]]:
    """Return a digest of a value's length and first bytes, and checksums of parts of its blocks."""
    digester = _Digester(inspection.SMALL, None)
    with log.ignoring(Exception, TooLarge, doing="sampling a global"):
        digester.dump([len(value) if type(value) in (list, dict, set) else 0, value])
    blocks = (block for _, block in digester.blocks.values())
    return digester.digest.hash.digest(), [block.checksum(sampled=True) for block in blocks]


class SentValue:
    """What a value held, in a form that keeps none of it alive but its packed containers.

    `lent` are the handles that it was packed with. A block or a container that was packed for the
    workers is compared with that copy, which makes this record almost free to take. A large value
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
        self._compared_in: Origin | None = None  # The cell of the last thorough comparison.
        self._taken_in: Origin | None = host.origin
        summary = _digest_of(value, self._limit)
        self._sample = _sample(value) if sampled and (summary is None or summary[1]) else None
        if self._sample:
            return
        if summary is None:
            containers = _Containers(packed.by_id(), object_arrays.known(), just_packed)
            self._limit, summary = None, _digest_of(value, None, containers)
            self._containers, self._arrays = containers.found, containers.arrays_found
        self._is_quick = bool(self._limit) and type(value) is not FunctionType
        self._digest = summary[0] if summary else None
        blocks = summary[1] if summary else []
        copies = Copies(lent if blocks else ())
        self._blocks = [
            (block.address and copies.of(block.address, block.size)) or block.checksum()
            for block in blocks
        ]

    def differs(self, value: object, *, thorough: bool = True) -> bool:
        """Whether the value has changed. Unless `thorough`, only what is quick is compared."""
        if self._sample:
            return thorough and _sample(value) != self._sample
        if self._digest is None or not (thorough or self._is_quick):
            return False
        summary = _digest_of(value, self._limit, _Containers(dict(self._containers), self._arrays))
        if summary is None or summary[0] != self._digest:
            return True
        return thorough and not all(map(_is_same, self._blocks, summary[1]))

    def claim_thorough_check(self, *, idle: bool) -> bool:
        """Whether to be thorough now, which is once in a cell.

        In the cell that sent the value, that waits until the workers have finished some work:
        a loop updates a value between rounds, and not between the submits of one round.
        """
        if self._compared_in is host.origin or (self._taken_in is host.origin and not idle):
            return False
        self._compared_in, self._taken_in = host.origin, None
        return True


def _is_same(old: Copy | int, block: _Block) -> bool:
    """Whether a block matches the workers' copy of it, or the checksum that it had."""
    if isinstance(old, int):
        return old == block.checksum()
    if block.address is None:
        return zlib.crc32(memory.bytes_at(old.address, old.size)) == block.checksum()
    return old.size == block.size and old.equals(block.address)


class StalenessCheck:
    """Compares the values that one group of workers was sent, within a budget of time.

    A thorough comparison, which each value has at most once in a cell, is not charged to it.
    """

    def __init__(self) -> None:
        self.sent_values: dict[str, SentValue] = {}
        self._rest_until = 0.0

    def changed(self, values: dict[str, object], *, idle: bool, since: float) -> list[str]:
        """Return the names of those values that differ from what was sent.

        `since` is when the caller began to gather the values, which counts as comparing.
        """
        found, excused = [], 0.0
        for name, value in values.items():
            if sent_value := self.sent_values.get(name):
                thorough, began = sent_value.claim_thorough_check(idle=idle), time.perf_counter()
                if thorough or since >= self._rest_until:
                    if sent_value.differs(value, thorough=thorough):
                        found.append(name)
                    if thorough:
                        excused += time.perf_counter() - began
        spent = time.perf_counter() - since - excused
        # Each second spent is paid for with `1 / _SHARE` of rest, less a credit of one burst.
        self._rest_until = max(self._rest_until, since - _BURST / _SHARE) + spent / _SHARE
        return found

    @property
    def is_resting(self) -> bool:
        """Whether the budget is spent for now. It keeps a flood of submits from being slowed."""
        return time.perf_counter() < self._rest_until

    def wake(self) -> None:
        self._rest_until = 0.0
