"""What a descriptor and a Windows handle have in common: one owner, who closes it once."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar


class Owner:
    value: int
    _release: ClassVar[Callable[[int], object]]  # On the class, as globals may be gone at exit.

    def detach(self) -> int:
        value, self.value = self.value, -1
        return value

    def close(self) -> None:
        if (value := self.detach()) >= 0:
            try:  # noqa: SIM105 - this also runs at exit, when `contextlib` may be gone.
                type(self)._release(value)
            except OSError:
                pass

    __del__ = close
