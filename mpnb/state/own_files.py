"""Notes the file and the source of each of the user's modules, as soon as it has been imported.

The file may be edited afterwards, and workers must run the code that the notebook is running.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import NamedTuple

from mpnb.namespace import identity
from mpnb.namespace.cells import record
from mpnb.namespace.ownership import file_of, is_users

MAX_SOURCE = 1 << 20  # Bytes. A longer file is not read.


class Location(NamedTuple):
    """Where a worker finds one of the user's modules."""

    file: str
    folders: list[str] | None
    source: bytes | None  # Only if the file no longer holds what the notebook is running.
    run: tuple[int, int]  # Differs each time that the module is run: a process's id, and a count.


class _UsersModule(NamedTuple):
    """One of the user's modules, as it was when this process first saw it imported."""

    spec: ModuleSpec  # A reload gives the module a new one.
    location: Location
    version: tuple[int, int] | None  # Of its file.


# These describe the imports of the whole process, so they last as long as it does.
_seen: set[str] = set()  # The names in `sys.modules` at the last `watch_modules`.
_runs = itertools.count()
noted: dict[str, _UsersModule] = {}


def file_version(file: str) -> tuple[int, int] | None:
    """Return a file's time of change and size, or None if it cannot be found."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _note_module(name: str) -> None:
    """Record the file and source of one of the user's modules, if an ordinary loader made it."""
    module = sys.modules[name]
    namespace = identity.module_dict(module)
    spec, file = namespace.get("__spec__"), os.path.abspath(file_of(module) or "")
    if "__notebook_names__" in namespace or not (spec and spec.name == name):
        return
    source, version = None, file_version(file)
    if type(spec.loader) is SourceFileLoader and version and version[1] < MAX_SOURCE:
        with contextlib.suppress(OSError), open(file, "rb") as text:
            source = text.read()
    elif type(spec.loader) not in (SourceFileLoader, ExtensionFileLoader):
        return
    folders = spec.submodule_search_locations
    run = os.getpid(), next(_runs)
    location = Location(file, folders and list(map(os.path.abspath, folders)), source, run)
    noted[name] = _UsersModule(spec, location, version)
    record.revision += 1  # No `import` may have shown it, as with `%%cython`.


def watch_modules() -> None:
    """Note the user's modules as soon as they are imported or reloaded, before any edit."""
    if len(_seen) != len(sys.modules):
        new = set(sys.modules) - _seen
        _seen.intersection_update(sys.modules)
        _seen.update(new)
        for name in filter(is_users, new):
            _note_module(name)
    for name, module in list(noted.items()):
        if (
            not is_users(name)
            or identity.module_dict(sys.modules[name]).get("__spec__") is not module.spec
        ):
            del noted[name]
            if is_users(name):
                _note_module(name)


def note_early_imports() -> None:
    """As mpnb is loaded: record the libraries that the user's modules have already imported."""
    watch_modules()
    for own in list(noted):
        for value in list(identity.module_dict(sys.modules[own]).values()):
            if type(value) is ModuleType:
                record.note_import(value.__name__)
            elif identity.is_definition(value) and identity.is_importable(value):
                record.note_import(value.__module__)


def locations() -> dict[str, Location]:
    """Return where the user's modules are, with the source of those whose files have changed."""
    watch_modules()
    found = {}
    for name, (_, location, version) in list(noted.items()):
        unchanged = file_version(location.file) == version
        found[name] = location._replace(source=None) if unchanged else location
    return found


def _sources_of(package: str) -> list[bytes]:
    modules = list(noted.items())
    found = (m.location.source for name, m in modules if name.partition(".")[0] == package)
    return list(filter(None, found))


@functools.lru_cache(maxsize=4096)
def _words_in_imports(source: bytes) -> frozenset[str]:
    lines = re.findall(rb"\b(?:import|from) [\w., ]+", source)
    return frozenset(map(bytes.decode, re.findall(rb"\w+", b" ".join(lines))))


def imported_by(package: str) -> set[str]:
    """Return the names that one of the user's packages may import. A worker asks for any other."""
    return set().union(*map(_words_in_imports, _sources_of(package)))


def mentions(package: str, word: bytes) -> bool:
    """Whether a word occurs in the source of one of the user's packages."""
    return any(word in source for source in _sources_of(package))
