"""Look at a value without sending it: `survey` finds what it needs, `fingerprint` hashes it."""

from __future__ import annotations

import gc
import hashlib
import itertools
import sys
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb.base.host import host
from mpnb.namespace import bytecode, identity
from mpnb.serialize import arrays, arrow, memory, reducers
from mpnb.serialize.base_pickler import TooLarge
from mpnb.serialize.calls import Reduction
from mpnb.serialize.recursion import RecursivePickler

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer
    from torch import Tensor

SMALL = 128 << 10
_SURVEY_LIMIT = 20_000  # Objects in all.
_SAMPLE = 2000  # Parts of any one object.
# A class's private attribute counts only if it has one of these types. Any other may be a cache.
_NEVER_CACHES = {FunctionType, bool, int, float, str}


class Survey(NamedTuple):
    """What a value's code reads, and whether it holds a lock, a queue or a shared value."""

    reads: bytecode.Reads
    shares: bool


def survey(value: Any) -> Survey:
    """Find the globals that a value's code reads, and whether it holds anything shared.

    Pickling finds the same things. This is for a value that a worker already has, and is not
    packed.
    """
    reads, shares = bytecode.Reads(), False
    waiting, seen = [value], {id(host.main_namespace)}
    while waiting and len(seen) < _SURVEY_LIMIT:
        value = waiting.pop()
        kind = type(value)
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind, ModuleType):
            reads.packages.add(str(identity.module_dict(value).get("__name__")).partition(".")[0])
            continue
        if identity.is_definition(value) and identity.is_importable(value):
            reads.packages.add(value.__module__.partition(".")[0])
            continue
        _, is_shared, _, _ = reducers.for_type(kind)
        if is_shared or (hasattr(kind, "_type_") and hasattr(value, "_wrapper")):  # A `RawArray`.
            shares = True
        if kind is FunctionType:
            reads.add(bytecode.reads_of_function(value))
            parts = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        elif reducers.is_opaque(kind):
            continue
        elif kind in (list, tuple, set, dict):
            parts = list(itertools.islice(value.values() if kind is dict else value, _SAMPLE))
        else:
            parts = [kind, *gc.get_referents(value)[:_SAMPLE]]
        waiting += filter(gc.is_tracked, parts)
    return Survey(reads, shares)


class Digest:
    """A file that hashes what is written to it, and raises `TooLarge` beyond its limit."""

    def __init__(self, limit: int | None = SMALL) -> None:
        self.hash, self.size, self.limit = hashlib.blake2b(digest_size=16), 0, limit

    def write(self, data: ReadableBuffer) -> None:
        self.size += memoryview(data).nbytes
        if self.limit and self.size > self.limit:
            raise TooLarge
        self.hash.update(data)


class Fingerprinter(RecursivePickler):
    """Writes the contents of data to a digest, and only a name or an address for anything else.

    This is not a `Pickler` because its bytes are never unpickled: they need only change when the
    value does. So `str` and `list` in its reductions merely carry what is to be hashed.
    """

    def __init__(self, digest: Digest, protocol: int = 4, **options: Any) -> None:
        super().__init__(digest, protocol, **options)
        self.protocol, self._limit = protocol, digest.limit
        self.fast = True  # With a memo, the bytes would depend on which strings are one object.
        self.seen: dict[int, object] = {}
        # The ids of types that have been through the checks below, which later instances skip.
        self._plain: set[int] = set()  # Their instances are read through `vars`.
        self._reduced: set[int] = set()  # Their instances are read through `__reduce_ex__`.

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is str or value is list:
            return NotImplemented
        if id(value) in self.seen:
            return str, (0,)
        self.seen[id(value)] = value
        if id(kind) in self._plain:
            return list, (), (kind, vars(value))  # Without calling its `__getstate__`.
        if id(kind) in self._reduced:
            return self._reduce(value)
        if issubclass(kind, type):
            if value.__module__ != "__main__":
                return str, (value.__qualname__,)
            own = vars(value).items()
            return list, ([(k, v) for k, v in own if k[:1] != "_" or type(v) in _NEVER_CACHES],)
        if hasattr(kind, "untyped_storage"):
            if value.device.type != "cpu" or value.layout.__str__() != "torch.strided":
                return self.unreadable_tensor(value)
            return self._memory(value.untyped_storage(), value.data_ptr(), value.nbytes, value)
        if (
            hasattr(kind, "__array_interface__")
            and hasattr(kind, "base")
            and arrays.is_mapped(value)
        ):
            return str, (value.__array_interface__["data"][0],)  # To read it could be fatal.
        if hasattr(kind, "__array_interface__") and not value.dtype.hasobject and value.ndim:
            return self._memory(None, value.__array_interface__["data"][0], value.nbytes, value)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and value.ndim:
            return self.objects(value)
        if (data := arrow.data_of_column(value)) is not None:
            return list, ([data],)
        if arrow.is_buffer(value) and value.size > SMALL and "numpy" in sys.modules:
            return list, ([sys.modules["numpy"].frombuffer(value, "uint8")],)
        is_code = identity.is_definition(value) or issubclass(kind, ModuleType)
        if is_code or reducers.is_opaque(kind) or kind.__module__ == "logging":
            return str, (kind.__name__,)
        if hasattr(kind, "_type_") and hasattr(value, "_wrapper"):  # A `RawArray` is shared.
            return str, (kind.__name__,)
        if kind.__module__ == "__main__" and hasattr(value, "__dict__") and kind.__base__ is object:
            self._plain.add(id(kind))
            return list, (), (kind, vars(value))
        is_arrows = kind.__module__.startswith("pyarrow") or hasattr(kind, "__arrow_array__")
        if not (hasattr(kind, "__array_interface__") or hasattr(kind, "_type_") or is_arrows):
            self._reduced.add(id(kind))
        return self._reduce(value)

    def _reduce(self, value: object) -> Reduction:
        try:
            return value.__reduce_ex__(self.protocol)
        except Exception:  # It cannot be pickled, but what holds it can still be compared.
            return str, (type(value).__name__,)

    def objects(self, array: Any) -> Reduction:
        """Reduce an array of Python objects.

        Each item takes at least a byte, so there is no need to read more items than the limit has
        bytes.
        """
        items = array.flat[: self._limit + 1] if self._limit else array.flatten()
        return list, ((array.shape, items.tolist()),)

    def _memory(self, storage: Any, address: int, size: int, value: Any) -> Reduction:
        """Reduce an array, or a tensor with its `storage`. Shared memory gives only its address."""
        if (storage is not None and storage.is_shared()) or memory.shared_span(address, address):
            return str, (address,)
        if size > SMALL or (storage is not None and storage.nbytes() > SMALL):
            return self.large_memory(storage, address, value)
        if storage is None:
            return list, ((value.shape, value.tobytes()),)
        return list, ((bytes(memory.bytes_at(storage.data_ptr(), storage.nbytes())),),)

    def large_memory(self, storage: object, address: int, value: object) -> Reduction:
        """Give up on a large array or tensor. A subclass may reduce it instead."""
        raise TooLarge

    def unreadable_tensor(self, tensor: Tensor) -> Reduction:
        """Give up on a tensor that is on a device or is not dense. A subclass may reduce it."""
        raise TooLarge


def fingerprint(value: object) -> bytes | None:
    """Return a hash that changes when the value does.

    The result is None if the value is too large to compare at every submit, or cannot be read.
    """
    digest = Digest()
    try:
        Fingerprinter(digest).dump(value)
    except (Exception, TooLarge):
        return None
    return digest.hash.digest()
