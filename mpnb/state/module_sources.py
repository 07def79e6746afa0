"""Lets a worker on another machine import the user's own modules, whose files it cannot see.

The worker's finder asks the kernel for each module as it is imported. So only the source that the
work needs leaves the notebook's machine, and none is written to the other one's disk. A module
keeps the file name that it has in the notebook, which is how tracebacks and crash reports show it.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import NamedTuple

from mpnb.namespace.ownership import is_users_file


class ModuleSource(NamedTuple):
    """One of the user's modules. A namespace package has no `file`."""

    file: str | None
    text: bytes
    folders: list[str] | None
    children: list[tuple[str, bool]]  # Each submodule's name, and whether it is a package.


# In the kernel.


def names_on_path() -> set[str]:
    """Return the top-level names that may be modules of the user's, imported yet or not."""
    names = set()
    for folder in sys.path:
        with contextlib.suppress(OSError):
            if isinstance(folder, str) and is_users_file("", os.path.abspath(folder) + os.sep):
                entries = list(os.scandir(folder or os.curdir))
                found = (e.name for e in entries if e.name.endswith(".py") or e.is_dir())
                names |= {name.removesuffix(".py") for name in found}
    return set(filter(str.isidentifier, names))


def _find(name: str) -> ModuleSpec | None:
    """Find a module as an import would, but without running it or the packages that it is in."""
    parent, _, _ = name.rpartition(".")
    if name in sys.modules or not parent:
        with contextlib.suppress(ValueError):  # It has no spec.
            return importlib.util.find_spec(name)
        return None
    folders = _folders_of(_find(parent))
    # Under its last name alone, as a namespace package would look for its parent in `sys.modules`.
    return PathFinder.find_spec(name.rpartition(".")[2], folders) if folders else None


def _folders_of(spec: ModuleSpec | None) -> list[str] | None:
    if spec is None or (locations := spec.submodule_search_locations) is None:
        return None
    # To iterate over a namespace package's folders could look for them again, under the short name.
    return [os.path.abspath(folder) for folder in getattr(locations, "_path", locations)]


def read(name: str, imported_text: bytes | None) -> ModuleSource | None:
    """Return a module's source, or None unless it is one of the user's Python files or folders.

    `imported_text` is what the file held when the notebook imported it, if that is known.
    """
    if (spec := _find(name)) is None:
        return None
    folders = _folders_of(spec)
    file = os.path.abspath(spec.origin) if spec.origin and spec.has_location else None
    places = [file] if file else folders
    if not (places and all(is_users_file(name, place) for place in places)):
        return None
    text = b""
    if file:
        if not isinstance(spec.loader, SourceFileLoader):
            return None
        text = spec.loader.get_data(file) if imported_text is None else imported_text
    children = [(child.name, child.ispkg) for child in pkgutil.iter_modules(folders or [])]
    return ModuleSource(file, text, folders, children)


# In a worker.


class _Loader(SourceLoader):
    """Runs source that came from the kernel. As it gives no file's time, no bytecode is cached."""

    def __init__(self, file: str, text: bytes) -> None:
        self._file, self._text = file, text

    def get_filename(self, fullname: str) -> str:
        return self._file

    def get_data(self, path: str) -> bytes:
        if path != self._file:
            raise FileNotFoundError(f"{path} was not sent: only Python files go to a cluster")
        return self._text


class _Folder:
    """Stands for a package's folder, so that `pkgutil.iter_modules` lists what it has."""

    def __init__(self, children: list[tuple[str, bool]]) -> None:
        self._children = children

    def find_spec(self, name: str, target: object = None) -> None:
        return None

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        return ((prefix + name, is_package) for name, is_package in self._children)


def spec_for(name: str, source: ModuleSource) -> ModuleSpec:
    loader = _Loader(source.file, source.text) if source.file else None
    spec = ModuleSpec(name, loader, origin=source.file)
    spec.has_location, spec.submodule_search_locations = bool(loader), source.folders
    for place, folder in enumerate(source.folders or ()):
        sys.path_importer_cache[folder] = _Folder([] if place else source.children)
    return spec
