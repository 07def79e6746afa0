"""Objects whose state is bytes in C, such as arrays. Each reads as one slot that holds a digest."""

from __future__ import annotations

import _random
import hashlib
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpnb.serialize import memory
from mpnb.state.modules.facets import Facet, names_of, per_type

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor


class Buffer(Facet):
    """A change to it can be seen, and not undone."""

    def __init__(self, name: str, state: Callable[[Any], Any]) -> None:
        super().__init__(name)
        self._state = state

    def read(self, owner: Any) -> dict[Any, Any]:
        return {None: hashlib.sha1(self._state(owner), usedforsecurity=False).digest()}

    def copy_of(self, owner: Any) -> Any:
        """What `put` needs in order to undo a change, or None."""
        return None


class _RandomState(Buffer):
    def __init__(self, name: str, get: Callable[[Any], Any], put: Callable[..., object]) -> None:
        super().__init__(name, lambda generator: pickle.dumps(get(generator)))
        self._get, self._put = get, put

    def copy_of(self, owner: Any) -> Any:
        return self._get(owner)

    def put(self, owner: Any, key: object, value: object) -> None:
        self._put(owner, value)


def _array_bytes(array: ndarray) -> Any:
    if array.flags.c_contiguous and array.nbytes:
        return memory.bytes_at(array.__array_interface__["data"][0], array.nbytes)
    return array.tobytes()


def _tensor_bytes(tensor: Tensor) -> Any:
    if tensor.is_cpu and not tensor.is_sparse and (storage := tensor.untyped_storage()).nbytes():
        return memory.bytes_at(storage.data_ptr(), storage.nbytes())
    return b"%d" % tensor._version


_BY_NAME = {
    "builtins.bytearray": Buffer("bytearray", bytes),
    "array.array": Buffer("array", bytes),
    "numpy.ndarray": Buffer("NumPy array", _array_bytes),
    "torch.Tensor": Buffer("tensor", _tensor_bytes),
    "builtins.generator": Buffer("generator", lambda g: b"%d" % (g.gi_suspended or not g.gi_frame)),
    "_random.Random": _RandomState(
        "Random's state", _random.Random.getstate, _random.Random.setstate
    ),
    "numpy.random.mtrand.RandomState": _RandomState(
        "RandomState's state", lambda r: r.get_state(legacy=False), lambda r, s: r.set_state(s)
    ),
    "numpy.random._generator.Generator": _RandomState(
        "Generator's state",
        lambda g: g.bit_generator.state,
        lambda g, s: setattr(g.bit_generator, "state", s),
    ),
}


@per_type
def of_instances(kind: type) -> tuple[Facet, ...]:
    return tuple(_BY_NAME[name] for name in names_of(kind) & _BY_NAME.keys())
