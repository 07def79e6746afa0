"""A slower pickler for what the C one cannot do: deep data, and data that a thread is changing."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from mpnb.serialize.stock import PYTHON_SAVERS

MAX_DEPTH = 500_000

_CHANGED = re.compile(r"(changed|changed size|mutated) during iteration")
_BASIC = {
    type(None), bool, int, float, str, bytes, bytearray, pickle.PickleBuffer,
    tuple, list, dict, set, frozenset,
}  # fmt: skip

Step = tuple[Callable[..., object], tuple[object, ...]]


class ChangedMeanwhile(RuntimeError):
    """Another thread changed a container, and Python did not notice."""


def is_race(error: BaseException) -> bool:
    """Whether the error means that a container changed while it was being pickled."""
    return type(error) is ChangedMeanwhile or (
        type(error) is RuntimeError and bool(_CHANGED.search(str(error)))
    )


class IterativePickler(pickle._Pickler):
    """The pure-Python pickler, changed so that nothing recurses and each container is read at once.

    While the base class saves an object, its calls to write bytes, to memoize and to save the
    object's parts are only listed as steps. A loop takes those steps afterwards.
    """

    dispatch: ClassVar[dict[type, Any]] = dict(PYTHON_SAVERS)

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        own: Any = self
        steps: list[Step] = []

        def later(action: Callable[..., object]) -> Callable[..., None]:
            return lambda *arguments: steps.append((action, arguments))

        # `expand` saves one object. With the methods below replaced, that only adds to `steps`.
        expand = super().save  # type: ignore[misc]
        expand_later = later(expand)
        own.save = lambda obj, save_persistent_id=True: expand_later(obj, save_persistent_id)
        own.memoize, own.write = later(self._memoize), later(own.framer.write)
        own._write_large_bytes = later(own.framer.write_large_bytes)
        override = own.reducer_override  # The C pickler never calls this for a basic type.
        own.reducer_override = lambda obj: NotImplemented if type(obj) in _BASIC else override(obj)
        # In place of the call stack: the steps left at each depth, with the next one last.
        levels: list[list[Step]] = [[(expand, (obj, save_persistent_id))]]
        try:
            while levels:
                if not levels[-1]:
                    levels.pop()
                    continue
                action, arguments = levels[-1].pop()
                action(*arguments)
                if steps:
                    levels.append(steps[::-1])
                    steps.clear()
                    if len(levels) > MAX_DEPTH:
                        raise RecursionError(f"it is nested too deeply: over {MAX_DEPTH:,} levels")
        finally:
            del own.save, own.memoize
            own.reducer_override = override
            own.write, own._write_large_bytes = own.framer.write, own.framer.write_large_bytes

    def _memoize(self, obj: object) -> None:
        own: Any = self
        if known := own.memo.get(id(obj)):  # A cycle has made the object already: use that one.
            own.framer.write(pickle.POP + own.get(known[0]))
        else:
            own.framer.write(own.put(len(own.memo)))
            own.memo[id(obj)] = len(own.memo), obj

    def _batch_appends(self, items: Iterable[object], *rest: object) -> None:
        super()._batch_appends(list(items), *rest)  # type: ignore[misc]

    def _batch_setitems(self, items: Iterable[object], *rest: object) -> None:
        super()._batch_setitems(list(items), *rest)  # type: ignore[misc]

    def _save_set(self, items: set[object]) -> None:
        """Save a set from a list of its members, which another thread cannot change."""
        self.save_reduce(set, (), list(items), state_setter=set.update, obj=items)  # type: ignore[attr-defined]

    dispatch[set] = _save_set
