"""At a worker's end: stops an exit handler from removing files that are not that worker's own."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

_REMOVALS = {"os.remove", "os.rmdir", "os.rename", "shutil.rmtree"}  # Python's audit events.
_PROGRAMS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn"}  # They could be `rm`.
_CREATIONS = {"open", "os.mkdir"}


class Refused(BaseException):
    """Says what was about to be done. It is no `Exception`, so the handler does not carry on."""


def paths_among(values: Iterable[Any]) -> set[str]:
    """Return, as absolute paths, those of these values that could be paths."""
    texts = (value for value in values if issubclass(type(value), str | bytes | PurePath))
    return {os.path.abspath(os.fsdecode(text)) for text in texts if text}


@contextlib.contextmanager
def removing_only(own: set[str]) -> Iterator[None]:
    """Raise `Refused` if the block removes or renames a path that is not `own`, or made by it.

    This adds an audit hook, which slows the process for good.
    """
    own, threads = set(own), {threading.get_ident()}
    removed: set[PurePath] = set()  # What is inside these may go too.

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() not in threads:
            return
        if event in _PROGRAMS:
            raise Refused("run a program that could remove files")
        if event in _CREATIONS:
            own.update(path for path in paths_among(arguments[:1]) if not os.path.lexists(path))
        elif event in _REMOVALS and arguments[-1] in (None, -1):  # Else it is within an `rmtree`.
            for path in paths_among(arguments[:1]):
                if os.path.lexists(path) and removed.isdisjoint(PurePath(path).parents):
                    if path not in own:
                        raise Refused(f"remove {path}")
                    removed.add(PurePath(path))

    sys.addaudithook(check)
    try:
        yield
    finally:
        threads.clear()
