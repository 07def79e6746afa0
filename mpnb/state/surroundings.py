"""Repeats in workers the environment, working folder and DLL folders that each import had.

A module may read those as it is imported, and the notebook may have changed them since. The kernel
notes them at each import, and a worker puts them back for the length of its own.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mpnb.base.patching import Stock, patcher
from mpnb.namespace import ownership

# What the interpreter or a native library reads once, as it loads. People set these for the sake of
# workers, so a worker's import has them as they are now.
_READ_AT_START = (
    r"PYTHON|LD_|DYLD_|LANG|LC_|MALLOC_"
    r"|.*_(NUM_THREADS|MAXIMUM_THREADS|VISIBLE_DEVICES|ALLOC_CONF)$"
)
# These stay behind when work goes to a cluster. They name this machine's folders, or are set by the
# kernel and by a local Dask cluster.
_OF_THIS_MACHINE = (
    r"(PYTHON|LD_LIBRARY_|DYLD_.*)?PATH$|TMPDIR$|TE?MP$|(OLD)?PWD$|PYTHONHASHSEED$|DASK_|JPY_|PYDEVD"
    r"|MALLOC_TRIM_THRESHOLD_$|(GIT_)?PAGER$|TERM$|CLICOLOR|FORCE_COLOR$"
)


class Surroundings(NamedTuple):
    variables: dict[str, str]
    folder: str | None
    dll_folders: tuple[str, ...]


class Difference(NamedTuple):
    """How the surroundings of an import differ from the notebook's present ones."""

    variables: dict[str, tuple[str | None, str | None]]  # Each as it was then, and as it is now.
    folder: str | None
    dll_folders: tuple[str, ...]  # All that it had.


_of_imports: dict[str, Surroundings] = {}  # By module.
_set_by_libraries: dict[str, tuple[str | None, str]] = {}  # Each as it was, and as one set it.
at_load = os.environ.copy()
of_parent: dict[str, Difference] = {}  # In a worker or a warm process, by module.


_added_dll_folders: list[Any] = []  # What `os.add_dll_directory` has given the user's code.


def _add_dll_directory(stock: Stock, path: str) -> object:
    added = stock(path)
    if ownership.is_users_frame(sys._getframe(2)):  # A library adds its own again in a worker.
        _added_dll_folders.append(added)
    return added


def watch() -> None:
    """On Windows, begin to note the DLL folders that the user's code adds."""
    if hasattr(os, "add_dll_directory"):
        patcher.wrap("os", "add_dll_directory", _add_dll_directory)


def dll_folders() -> tuple[str, ...]:
    """Return the user's DLL folders that are in force. One that has been closed has no path."""
    return tuple(dict.fromkeys(os.fspath(each.path) for each in _added_dll_folders if each.path))


def add_dll_folders(folders: tuple[str, ...]) -> list[Any]:
    """In a worker: add those of these folders that exist. Returns what removes each again."""
    return [os.add_dll_directory(folder) for folder in folders if os.path.isdir(folder)]  # type: ignore[attr-defined,unused-ignore]


def keep_dll_folders(folders: tuple[str, ...]) -> None:
    """In a worker: have just these folders in force."""
    for added in _added_dll_folders:
        if added.path:
            added.close()
    _added_dll_folders[:] = add_dll_folders(folders)


def current() -> Surroundings:
    """Return the present surroundings. Imports in a row that had equal ones share one object."""
    try:
        folder = os.getcwd()
    except OSError:
        folder = None
    now = Surroundings(os.environ.copy(), folder, dll_folders())
    last = next(reversed(_of_imports.values()), None)
    return last if last and now == last else now


def note(names: Iterable[str], then: Surroundings) -> None:
    """Record the surroundings in which these modules were imported."""
    _of_imports.update(dict.fromkeys(names, then))


def note_library_effects(before: Surroundings) -> None:
    """Record the variables that a library's import, which has just ended, has set."""
    for name, value in os.environ.copy().items() - before.variables.items():
        was, had_been_set_to = _set_by_libraries.get(name, (None, object()))
        old = before.variables.get(name)
        _set_by_libraries[name] = was if had_been_set_to == old else old, value


def read_at_start() -> dict[str, str]:
    """Return the variables that a new process must have from its start.

    What libraries' imports have set is left out, since that process makes the same imports.
    """
    found = {}
    for name in filter(re.compile(_READ_AT_START).match, list(os.environ)):
        was, set_to = _set_by_libraries.get(name, (None, None))
        now = os.environ.get(name)
        value = was if now == set_to else now
        if value is not None:
            found[name] = value
    return found


@functools.cache
def _at_start() -> dict[str, str]:
    """Return the environment with which this process began, which may be long before mpnb."""
    if sys.platform == "win32":  # There `os.environ` is a copy of this, which never changes.
        return {name.upper(): value for name, value in sys.modules["nt"].environ.items()}
    import psutil

    found = psutil.Process().environ()
    # setproctitle writes over it, and every variable would then seem to be the notebook's.
    is_intact = 2 * len(found.items() & at_load.items()) > len(at_load)
    return found if is_intact else at_load


def set_by_notebook() -> dict[str, str]:
    """Return the variables that the notebook has set, and that may go to another machine."""
    by_libraries = {(name, value) for name, (_, value) in _set_by_libraries.items()}
    changed = os.environ.copy().items() - _at_start().items() - by_libraries
    return {name: value for name, value in changed if not re.match(_OF_THIS_MACHINE, name)}


def _difference(then: Surroundings, now: Surroundings) -> Difference:
    names = {name for name, _ in then.variables.items() ^ now.variables.items()}
    variables = {
        name: (then.variables.get(name), now.variables.get(name))
        for name in sorted(names)
        if not re.match(_READ_AT_START, name)
    }
    return Difference(
        variables, None if then.folder == now.folder else then.folder, then.dll_folders
    )


def differences() -> dict[str, Difference]:
    """Return, by module, what a worker must change in order to import it as the notebook did."""
    now, noted = current(), _of_imports.copy()
    distinct = {id(then): then for then in noted.values()}
    found = {key: _difference(then, now) for key, then in distinct.items()}
    return of_parent | {
        name: found[id(then)] for name, then in noted.items() if any(found[id(then)])
    }


def differences_for_cluster() -> dict[str, Difference]:
    """Return `differences`, with no folders, and only the values that the notebook has set."""
    at_start, found = _at_start(), {}
    for module, difference in differences().items():
        pairs = {
            name: tuple(None if value == at_start.get(name) else value for value in pair)
            for name, pair in difference.variables.items()
            if not re.match(_OF_THIS_MACHINE, name)
        }
        found[module] = Difference({n: (then, now) for n, (then, now) in pairs.items()}, None, ())
    return found


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextlib.contextmanager
def of_import(module: str) -> Iterator[None]:
    """Give a worker's import of a module the surroundings that the notebook's had.

    A variable that the worker has set for itself stays.
    """
    variables, folder, for_dlls = of_parent.get(module) or ({}, None, ())
    with contextlib.ExitStack() as undo:
        for name, (then, now) in variables.items():
            if os.environ.get(name) == now:
                undo.callback(_set, name, now)
                _set(name, then)
        for added in add_dll_folders(for_dlls):
            undo.enter_context(added)
        if folder:
            with contextlib.suppress(OSError):  # One of the two has been deleted.
                undo.enter_context(contextlib.chdir(folder))
        yield
