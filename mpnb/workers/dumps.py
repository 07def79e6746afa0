"""Names, opens and reads the file to which a worker's faulthandler writes its stacks.

The worker writes and the kernel reads. With a file, the kernel need keep no descriptor open.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path

from mpnb.base import log
from mpnb.system.janitor import janitor

_MAX_CHARACTERS = 100_000
# A pid is not unique, as a spare process runs one worker after another.
_numbers = itertools.count()


def path_for(pid: int) -> str:
    """Return a new path for this process's dump, or "" if there can be no folder for it."""
    with log.ignoring(OSError, doing="making a folder for workers' stacks"):
        return os.path.join(janitor.folder(), f"{pid}-{next(_numbers)}.stacks")
    return ""


def open_in_worker(path: str) -> int:
    flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
    with log.ignoring(OSError, doing="making a file for this worker's stack"):
        return os.open(path, flags | os.O_CREAT | os.O_TRUNC, 0o600)
    return os.open(os.devnull, flags)


def read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text("utf-8", "replace")[-_MAX_CHARACTERS:]
    return ""


def read_when_whole(path: str, deadline: float, has_ended: Callable[[], bool]) -> str:
    """Read a dump that has been asked for, once it has stopped growing or the deadline is past."""
    seen, text = None, read(path)
    while not (has_ended() or (text and text == seen)) and time.monotonic() < deadline:
        time.sleep(0.005)
        seen, text = text, read(path)
    return text


def clear(path: str) -> None:
    with contextlib.suppress(OSError):
        os.truncate(path, 0)


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
