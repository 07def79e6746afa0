"""In a worker or a warm process: stops an import ahead of need from changing the user's files.

Libraries are imported ahead of need, in warm processes and as a worker starts. Without mpnb that
import might never happen, so it must not empty a log or remove a folder. The functions that change
files are patched while it runs. An audit hook would see more, but it cannot be removed, and would
slow the process for as long as it runs.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from mpnb.base.patching import Observed, patcher
from mpnb.system.installation import installed_folders

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_PROGRAMS_FOLDERS = {"__pycache__", "AppData", "Library", "site-packages", "dist-packages"}


class Refused(BaseException):
    """Ends an import that would write. It is no `Exception`, so the library does not carry on."""


def _absolute(values: list[object]) -> list[str]:
    """Return those of these values that are paths, made absolute."""
    paths = (value for value in values if isinstance(value, str | bytes | os.PathLike))
    return [os.path.abspath(os.fsdecode(path)) for path in paths]


def is_users_file(path: str) -> bool:
    """Whether an absolute path is the user's, and no program's temporary file, cache or setting."""
    full = PurePath(path)
    if os.path.normcase(full).startswith((*installed_folders(), "/dev/", "/proc/", "\\\\.\\")):
        return False
    working, temporary = PurePath(os.getcwd()), PurePath(os.path.realpath(tempfile.gettempdir()))
    is_in_working = full.is_relative_to(working)
    is_temporary = PurePath(os.path.realpath(full)).is_relative_to(temporary)
    # The user may be working in a folder that is inside the temporary one.
    if is_temporary and not (is_in_working and len(working.parts) > len(temporary.parts)):
        return False
    parts = full.relative_to(working).parts if is_in_working else full.parts
    return not any(part.startswith(".") or part in _PROGRAMS_FOLDERS for part in parts)


def _opened(file: object = None, mode: str = "r", *_: object, **__: object) -> list[object]:
    return [file] if set(mode) & set("wax+") else []


def _opened_raw(path: object, flags: int, *_: object, **__: object) -> list[object]:
    return [path] if flags & _WRITING else []


def _made(path: Any, *_: object, **__: object) -> list[object]:
    return [] if os.path.exists(path) else [path]


def _changed(*args: object, dir_fd: int | None = None, **kwargs: object) -> list[object]:
    """Take any argument for a path. A call with a `dir_fd` is from `rmtree`, which is guarded."""
    return [] if dir_fd is not None else [*args, *kwargs.values()]


# Each with a function of the same arguments, that gives the paths which the call would change.
_GUARDED: dict[str, dict[str, Callable[..., list[object]]]] = {
    "builtins": {"open": _opened},
    "io": {"open": _opened},
    "os": {"open": _opened_raw, "mkdir": _made}
    | dict.fromkeys(["remove", "unlink", "rmdir", "rename", "replace", "truncate"], _changed),
    "shutil": {"rmtree": _changed},
}


def _refuse_changes(paths_of: Callable[..., list[object]], *args: object, **kwargs: object) -> None:
    """Raise `Refused` if a call would change a user's file, and note who was importing."""
    paths = _absolute(paths_of(*args, **kwargs)) if _guard.is_on else []
    if any(map(is_users_file, paths)):
        frames = traceback.walk_stack(sys._getframe())
        _guard.writers.update(
            str(frame.f_globals.get("__name__")).partition(".")[0]
            for frame, _ in frames
            if frame.f_code.co_name == "<module>"
        )
        raise Refused
    written.update(paths)


class _Guard(threading.local):
    """Whether this thread is making a guarded import. Other threads may write as they like."""

    is_on = False

    def __init__(self) -> None:
        self.writers: set[str] = set()  # The packages that were importing when it refused.


_guard = _Guard()
written: set[str] = set()  # The programs' own paths that guarded imports have made or changed.
_refused: set[str] = set()  # The modules whose imports were stopped, and are not tried ahead again.


def _forget(names: set[str], packages: set[str]) -> None:
    """Take a half-made import out of `sys.modules`. An extension cannot be loaded twice."""
    for name in names:
        file = str(getattr(sys.modules[name], "__file__", ""))
        if name.partition(".")[0] in packages and not file.endswith((".so", ".pyd")):
            del sys.modules[name]


@contextlib.contextmanager
def _guarding() -> Iterator[None]:
    tempfile.gettempdir()  # The first call writes a file.
    with patcher.temporary() as patches:
        for module, functions in _GUARDED.items():
            for name, paths_of in functions.items():
                owner = sys.modules[module]
                check = functools.partial(_refuse_changes, paths_of)
                patches.set(owner, name, Observed(getattr(owner, name), check))
        _guard.is_on = True
        try:
            yield
        finally:
            _guard.is_on = False


def was_refused(name: str) -> bool:
    return name in _refused or name.partition(".")[0] in _refused


def import_ahead(name: str, do_import: Callable[[str], object]) -> None:
    """Import a library, unless that would write or remove one of the user's files."""
    if name in sys.modules or was_refused(name):
        return
    before = set(sys.modules)
    _guard.writers.clear()
    with contextlib.suppress(Refused), _guarding():
        do_import(name)
    if _guard.writers:
        _refused.add(name)
        _forget(sys.modules.keys() - before, _guard.writers)
