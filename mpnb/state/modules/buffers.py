"""Objects whose state is bytes in C, such as arrays. Each reads as one slot that holds a digest."""

from __future__ import annotations

import copy
import hashlib
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpnb.serialize import memory
from mpnb.serialize.calls import Reduction
from mpnb.state.modules.facets import Facet, bases_of, class_dict, per_type
from mpnb.state.modules.marks import Marker

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor


class Buffer(Facet):
    """`state` is what tells of a change. `take` gives a copy, and `restore` puts it in another."""

    def __init__(
        self,
        name: str,
        state: Callable[[Any], Any],
        take: Callable[[Any], Any] | None = None,
        restore: Callable[[Any, Any], object] | None = None,
        *,
        is_small: bool = False,
    ) -> None:
        super().__init__(name)
        self.is_small = is_small
        self._state, self._take, self._restore = state, take, restore

    def read(self, owner: Any) -> dict[Any, Any]:
        return {None: hashlib.sha1(self._state(owner), usedforsecurity=False).digest()}

    def export(self, owner: Any, value: object) -> Any:
        return self._take(owner) if self._take else _Uncopyable()

    def put(self, owner: Any, key: object, value: object) -> None:
        assert self._restore
        self._restore(owner, value)

    def marker(self, owners: list[Any]) -> Marker:
        return lambda: (list(map(self.read, owners)),)


class _Uncopyable:
    def __reduce__(self) -> Reduction:
        raise pickle.PicklingError("it has been used since its module was imported")


def _assign_all(owner: Any, values: Any) -> None:
    owner[:] = values


def _array_bytes(array: ndarray) -> Any:
    if array.flags.c_contiguous and array.nbytes:
        return memory.bytes_at(array.__array_interface__["data"][0], array.nbytes)
    return array.tobytes()


def _tensor_bytes(tensor: Tensor) -> Any:
    if tensor.is_cpu and not tensor.is_sparse and (storage := tensor.untyped_storage()).nbytes():
        return memory.bytes_at(storage.data_ptr(), storage.nbytes())
    return b"%d" % tensor._version


def _generator(name: str, take: Callable[[Any], Any], restore: Callable[..., object]) -> Buffer:
    return Buffer(
        name, lambda generator: pickle.dumps(take(generator)), take, restore, is_small=True
    )


def _stock(owner: Any, method: str) -> Any:
    """Past a subclass, such as `SystemRandom`, that refuses."""
    return next(class_dict(b)[method] for b in bases_of(type(owner))[::-1] if method in vars(b))


_BY_NAME: dict[str, Buffer | None] = {
    "builtins.bytearray": Buffer("bytearray", bytes, bytes, _assign_all),
    "array.array": Buffer("array", bytes, copy.copy, _assign_all),
    "numpy.memmap": None,  # It is shared through its file.
    "numpy.ndarray": Buffer(
        "NumPy array", _array_bytes, lambda a: a.copy(), lambda a, b: a.__setitem__(..., b)
    ),
    "torch.Tensor": Buffer(
        "tensor", _tensor_bytes, lambda t: t.detach().clone(), lambda t, u: t.data.copy_(u)
    ),
    "_random.Random": _generator(
        "Random", lambda r: _stock(r, "getstate")(r), lambda r, s: _stock(r, "setstate")(r, s)
    ),
    "numpy.random.mtrand.RandomState": _generator(
        "RandomState", lambda r: r.get_state(legacy=False), lambda r, s: r.set_state(s)
    ),
    "numpy.random._generator.Generator": _generator(
        "Generator",
        lambda g: g.bit_generator.state,
        lambda g, s: setattr(g.bit_generator, "state", s),
    ),
    "builtins.generator": Buffer("generator", lambda g: b"%d" % (g.gi_suspended or not g.gi_frame)),
}


@per_type
def of_instances(kind: type) -> tuple[Facet, ...]:
    names = (f"{base.__module__}.{base.__name__}" for base in bases_of(kind))
    found = next((_BY_NAME[name] for name in names if name in _BY_NAME), None)
    return (found,) if found else ()
