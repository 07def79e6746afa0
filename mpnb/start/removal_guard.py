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
_CREATIONS_AND_REMOVALS = {"open", "os.mkdir", *_REMOVALS}


class Refused(BaseException):
    """Says what was about to be done. It is no `Exception`, so the handler does not carry on."""


def paths_among(values: Iterable[Any]) -> set[str]:
    """Return, as absolute paths, those of these values that could be paths."""
    texts = (value for value in values if issubclass(type(value), str | PurePath))
    return {os.path.abspath(text) for text in texts if text}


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
        if event not in _CREATIONS_AND_REMOVALS or type(arguments[0]) is int:
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if not os.path.lexists(path):
            own.add(path)
        # With a folder's descriptor, it is a step of an `rmtree` that has been let through.
        elif event in _REMOVALS and arguments[-1] in (None, -1):
            if path not in own and removed.isdisjoint(PurePath(path).parents):
                raise Refused(f"remove {path}")
            removed.add(PurePath(path))

    sys.addaudithook(check)
    try:
        yield
    finally:
        threads.clear()
