"""Records which `mpnb.checkpoint` blocks are open."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from threading import get_ident
from typing import TYPE_CHECKING, Protocol

from mpnb.base.host import host

if TYPE_CHECKING:
    from collections.abc import Callable
    from threading import RLock

    from mpnb.checkpoints.dependencies import Initializer
    from mpnb.checkpoints.resuming import Outdated, ResumedJob

    class OpenBlock(Protocol):
        """What a pool uses of an `OpenCheckpoint`, whose module imports this one."""

        lock: RLock
        restored: int
        on_failure: dict[object, Callable[[Exception], bool]]
        keep_last_results: Callable[[Exception], object]

        def job(self, key: object, initializer: Initializer, outdated: Outdated) -> ResumedJob: ...


# Each open block, innermost last, with the thread that entered it. A forked child starts with none.
blocks: list[tuple[OpenBlock, int]] = []
_paused: list[int] = []  # Threads.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=blocks.clear)


def current() -> OpenBlock | None:
    """Return the block that saves a job which this thread submits now, or None."""
    return host.innermost(blocks) if blocks and get_ident() not in _paused else None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Save none of this thread's jobs, as it is running a task that a worker would have run."""
    _paused.append(get_ident())
    try:
        yield
    finally:
        _paused.remove(get_ident())
