"""In a worker: warns when the user's code calls `hash` on text, and gets other numbers.

Each new interpreter salts its hashes of text afresh, where a forked one has the kernel's salt.
"""

from __future__ import annotations

import contextlib
import re
import sys
from types import ModuleType

from mpnb.base import journal

_PROBE = "mpnb"
_of_kernel: list[int] = []  # In a worker, the kernel's hash of the probe.
_has_warned: list[bool] = []  # Not empty once this worker has.


def kernels() -> int:
    """Return the kernel's hash of the probe, for a new worker to compare with its own."""
    return _of_kernel[0] if _of_kernel else hash(_PROBE)


def adopt(of_kernel: int) -> None:
    _of_kernel[:] = [of_kernel]


def differ() -> bool:
    """Whether this process hashes text otherwise than the kernel does."""
    return kernels() != hash(_PROBE)


def _has_text(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_has_text, value))
    return isinstance(value, str | bytes) and bool(value)


def watch(name: str) -> None:
    """Have one of the user's modules, which has just been imported, use `watched_hash`."""
    module = sys.modules.get(name)
    if not differ() or type(module) is not ModuleType:
        return
    file = getattr(module, "__file__", "")
    if file.endswith(".py"):
        with contextlib.suppress(OSError), open(file, "rb") as source:
            if re.search(rb"(?<![\w.])hash\b", source.read()):
                vars(module).setdefault("hash", watched_hash)


def watched_hash(value: object, /) -> int:
    """Stand in for `hash` in the user's code, and warn the first time that it is given text.

    A call from a `__hash__` is passed over, since that serves only this process's own tables.
    """
    caller = sys._getframe(1).f_code
    if not _has_warned and caller.co_name != "__hash__" and _has_text(value) and differ():
        _has_warned.append(True)
        journal.finding(
            "hash_differs",
            f"`{caller.co_qualname}` calls hash() on text, which gives other numbers in workers "
            "than in the notebook.",
            "use zlib.crc32(text.encode()), or set PYTHONHASHSEED before Jupyter starts",
            about="hash",
        )
    return hash(value)
