"""The base class of `Handle`, on both platforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar


class Owner:
    """Owns a descriptor or a Windows handle, and closes it once. After that, `value` is -1."""

    value: int
    _release: ClassVar[Callable[[int], object]]  # On the class, as globals may be gone at exit.

    def detach(self) -> int:
        """Give up the value without closing it. The caller then owns it."""
        value, self.value = self.value, -1
        return value

    def close(self) -> None:
        if (value := self.detach()) >= 0:
            try:  # noqa: SIM105 - this also runs at exit, when `contextlib` may be gone.
                type(self)._release(value)
            except OSError:
                pass

    __del__ = close
