"""Reads and writes state that C keeps: an array's items, a generator's state, a cache's entries.

Small state is watched through an accessor with one slot, which holds its bytes or a digest. Large
data is never read to see whether it has changed: it is sent whenever a worker needs its module, and
copied into the worker's own.
"""

from __future__ import annotations

import _random
import array
import hashlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

from mpnb.serialize import caches
from mpnb.state.modules import accessors
from mpnb.state.modules.accessors import Accessor, names_of, per_type

_SMALL = 1 << 16  # Bytes. A larger buffer is not watched.

worker_number = [0]  # Set as a worker starts. No two of a kernel's workers have the same.


# Arrays, tensors and frames.

_BUFFERS = {"builtins.bytearray", "array.array", "numpy.ndarray"}
_DATA = {*_BUFFERS, "torch.Tensor", "pandas.core.generic.NDFrame"}


def _is_numpy(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_foreign_memory(value: Any) -> bool:
    """Whether this data is a view of a file or of shared memory, which can be fatal to read."""
    if _is_numpy(value):
        base_of = sys.modules["numpy"].ndarray.base.__get__
        while _is_numpy(value):
            value = base_of(value)
        return value is not None and type(value) not in (bytes, bytearray)
    if "torch.Tensor" in names_of(type(value)):
        is_dense_on_cpu = value.is_cpu and value.layout is sys.modules["torch"].strided
        return bool(is_dense_on_cpu and value.is_shared())
    return False


def _bytes_of(value: Any) -> bytes:
    return sys.modules["numpy"].ndarray.tobytes(value) if _is_numpy(value) else bytes(value)


def _is_small(value: Any) -> bool:
    if not _is_numpy(value):
        return len(value) * getattr(value, "itemsize", 1) <= _SMALL
    numpy = sys.modules["numpy"]
    return type(value) is numpy.ndarray and value.nbytes <= _SMALL and not value.dtype.hasobject


class _Bytes(Accessor):
    """The contents of a small buffer. One that has outgrown the limit reads as None."""

    def read(self, owner: object) -> dict[Any, Any]:
        return {None: _bytes_of(owner) if _is_small(owner) else None}

    def put(self, owner: Any, key: object, value: Any) -> None:
        if _is_numpy(owner):
            owner[...] = sys.modules["numpy"].frombuffer(value, owner.dtype).reshape(owner.shape)
        else:
            owner[:] = array.array(owner.typecode, value) if hasattr(owner, "typecode") else value


BYTES = _Bytes("bytes")


def can_overwrite(data: object) -> bool:
    """Whether `overwrite` can write to data of this type. An array's subclass may hold more."""
    return not _is_numpy(data) or type(data) is sys.modules["numpy"].ndarray


def overwrite(mine: Any, theirs: Any) -> bool:
    """Make a worker's own data equal to the kernel's in place, so that every name for it sees that.

    Returns False if that cannot be done, as when it has another type or shape.
    """
    if type(mine) is not type(theirs) or not can_overwrite(mine):
        return False
    names = names_of(type(mine))
    if "numpy.ndarray" in names or "torch.Tensor" in names:
        if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype) or is_foreign_memory(mine):
            return False
        if _is_numpy(mine):
            return _overwrite_array(mine, theirs)
        return _overwrite_tensor(mine, theirs)
    if type(mine) in (bytearray, array.array):
        mine[:] = theirs
        return True
    for accessor in accessors.of_instances(type(mine)):
        old, new = accessor.read(mine), accessor.read(theirs)
        if isinstance(new, list):
            accessor.put(mine, None, new)
            continue
        for key in old:
            accessor.drop(mine, key)
        for key, value in new.items():
            accessor.put(mine, key, value)
    return True


def _overwrite_array(mine: Any, theirs: Any) -> bool:
    numpy = sys.modules["numpy"]
    # To write what is there already would copy the pages that the template shares.
    is_comparable = (
        mine.flags.c_contiguous and theirs.flags.c_contiguous and not mine.dtype.hasobject
    )
    if is_comparable and numpy.array_equal(*(a.reshape(-1).view("u1") for a in (mine, theirs))):
        return True
    if mine.flags.writeable:
        numpy.copyto(mine, theirs)
    return bool(mine.flags.writeable)


def _overwrite_tensor(mine: Any, theirs: Any) -> bool:
    if mine.device != theirs.device or mine.layout is not sys.modules["torch"].strided:
        return False
    mine.data.copy_(theirs.detach())
    if mine.is_leaf and theirs.is_leaf:
        mine.requires_grad, mine.grad = theirs.requires_grad, theirs.grad
    return True


# Random generators.


def _seed_bits(bits: Any, seed: int) -> None:
    bits.state = type(bits)(seed).state


class Generator(Accessor):
    """A random generator's state, which reads as a digest.

    To put a digest does not restore the kernel's state. It seeds a stream of the worker's own,
    which derives from that state and the worker's number.
    """

    def __init__(
        self,
        name: str,
        get_state: Callable[[Any], object],
        set_state: Callable[[Any, Any], object],
        seed: Callable[[Any, int], object],
        summary: Callable[[Any], object] = lambda state: state,
    ) -> None:
        super().__init__(name)
        self.get_state, self.set_state = get_state, set_state
        self._seed, self._summary = seed, summary

    def read(self, owner: object) -> dict[Any, Any]:
        return {None: _digest(pickle.dumps(self._summary(self.get_state(owner))))}

    def put(self, owner: object, key: object, value: Any) -> None:
        digest = _digest(b"%d " % worker_number[0] + value)
        self._seed(owner, int.from_bytes(digest) >> 1)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def _seed_python(generator: Any, seed: int) -> None:
    _random.Random.seed(generator, seed)
    if getattr(generator, "gauss_next", None) is not None:
        generator.gauss_next = None


_GENERATORS = {
    "_random.Random": Generator(
        "Random", _random.Random.getstate, _random.Random.setstate, _seed_python, hash
    ),
    "numpy.random.mtrand.RandomState": Generator(
        "RandomState",
        lambda r: r.get_state(legacy=False),
        lambda r, state: r.set_state(state),
        lambda r, seed: r.set_state(type(r)(type(r._bit_generator)(seed)).get_state(legacy=False)),
    ),
    "numpy.random._generator.Generator": Generator(
        "Generator",
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
        lambda g, seed: _seed_bits(g.bit_generator, seed),
    ),
    "torch._C.Generator": Generator(
        "torch generator",
        lambda g: g.get_state(),
        lambda g, state: g.set_state(state),
        lambda g, seed: g.manual_seed(seed),
        lambda state: state.tolist(),
    ),
}


def give_own_stream(value: object) -> None:
    """Give this object the worker's own stream, if it is a random generator."""
    for accessor in of_instances(type(value)):
        if isinstance(accessor, Generator):
            accessor.put(value, None, accessor.read(value)[None])


# Caches, and objects that have been used.


class _CacheUse(Accessor):
    """How an `lru_cache` has been used. Its entries are read only when they are to be sent."""

    def read(self, owner: Any) -> dict[Any, Any]:
        info = owner.cache_info()
        return {None: info.misses if info.currsize else 0}

    def put(self, owner: object, key: object, value: Any) -> None:
        caches.fill(owner, value)


class Use(Accessor):
    """A sign that an object has been used, in a way that cannot be repeated in a worker."""

    def __init__(self, name: str, sign: Callable[[Any], object]) -> None:
        super().__init__(name)
        self._sign = sign

    def read(self, owner: object) -> dict[Any, Any]:
        return {None: self._sign(owner)}


CACHE = _CacheUse("cache")
_BY_NAME: dict[str, Accessor] = {
    **_GENERATORS,
    "functools._lru_cache_wrapper": CACHE,
    "builtins.generator": Use("iteration", lambda g: g.gi_suspended or not g.gi_frame),
}


@per_type
def of_instances(kind: type) -> tuple[Accessor, ...]:
    """Return the accessors of the state that C keeps for this class's instances."""
    return tuple(_BY_NAME[name] for name in names_of(kind) & _BY_NAME.keys())


@per_type
def is_data_type(kind: type) -> bool:
    """Whether this class's instances are buffers, arrays, tensors or frames."""
    return not _DATA.isdisjoint(names_of(kind))


@per_type
def _is_buffer_type(kind: type) -> bool:
    return not names_of(kind).isdisjoint(_BUFFERS)


def is_watchable(data: Any) -> bool:
    """Whether this data is a buffer or an array that is small enough for `BYTES`."""
    return _is_buffer_type(type(data)) and _is_small(data)
