"""Faster imports on Windows, where every question about a file is slow, and torch has thousands.

While a new interpreter imports, the answers for installed files come from one listing of each
folder, and their bytecode from one file that an earlier interpreter wrote.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from mpnb.base import log
from mpnb.base.patching import Stock, patcher
from mpnb.system.installation import installed_folders

IS_NEEDED = sys.platform == "win32"
_BY_TIME = bytes(4)  # A bytecode file's flags. The other kinds may go unchecked.


class _Listings:
    """Answers `stat`, `exists` and `realpath` under `roots` from one listing of each folder."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = tuple(os.path.join(root, "").lower() for root in roots)
        self._entries = functools.cache(self._list)
        self._real_folder = functools.cache(os.path.realpath)

    @staticmethod
    def _list(folder: str) -> dict[str, os.DirEntry[str]]:
        try:
            return {entry.name: entry for entry in os.scandir(folder) if not entry.is_symlink()}
        except OSError:
            return {}

    def _entry(self, path: object) -> os.DirEntry[str] | None:
        """Look a path up in its folder's listing.

        What is not listed may have been made since, so on None the caller asks the system as usual.
        """
        if not (isinstance(path, str) and path.lower().startswith(self._roots)):
            return None
        folder, _, name = path.rpartition(os.sep)
        return self._entries(folder).get(name)

    def _is_source(self, path: object) -> bool:
        return isinstance(path, str) and path.endswith(".py") and bool(self._entry(path))

    def stat(self, stock: Stock, path: str) -> os.stat_result:
        entry = self._entry(path)
        return entry.stat() if entry else stock(path)

    def exists(self, stock: Stock, path: object) -> bool:
        return self._is_source(path) or stock(path)

    def realpath(self, stock: Stock, path: Any, **options: object) -> object:
        if not self._is_source(path):
            return stock(path, **options)
        folder, name = os.path.split(path)
        return os.path.join(self._real_folder(folder), name)


class _Bundle:
    """One file that holds the contents of many bytecode files, by their paths.

    Python checks each entry against its source's time and size, so a stale one is not run.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._held: dict[str, bytes] = {}
        self._new: dict[str, bytes] = {}
        with contextlib.suppress(OSError, EOFError, ValueError), open(path, "rb") as file:
            self._held = marshal.loads(file.read())

    def get_data(self, stock: Stock, loader: object, path: str) -> bytes:
        if path in self._held:
            return self._held[path]
        data: bytes = stock(loader, path)
        if str(path).endswith(".pyc") and "__pycache__" in str(path) and data[4:8] == _BY_TIME:
            self._new[str(path)] = data
        return data

    def save(self) -> None:
        if not self._new:
            return
        draft = f"{self._path}.{os.getpid()}"
        # The disk may be full, or another process may be reading the bundle.
        with log.ignoring(OSError, doing="saving bytecode"):
            try:
                with open(draft, "wb") as file:
                    file.write(marshal.dumps(self._held | self._new))
                os.replace(draft, self._path)
            finally:
                os.unlink(draft)


@contextlib.contextmanager
def quick_imports(
    bundle_path: str | None = None, roots: Sequence[str] | None = None
) -> Iterator[None]:
    """Speed up the block's imports from `roots`: by default the installed folders, on Windows."""
    if roots is None:
        installed = installed_folders()
        roots = installed if IS_NEEDED else ()
    if not roots:
        yield
        return
    listings = _Listings(roots)
    bundle = _Bundle(bundle_path) if bundle_path else None
    with patcher.temporary() as patches:
        patches.wrap("_frozen_importlib_external", "_path_stat", listings.stat)
        patches.wrap("os.path", "exists", listings.exists)
        patches.wrap("os.path", "realpath", listings.realpath)
        if bundle:
            patches.wrap("_frozen_importlib_external", "FileLoader.get_data", bundle.get_data)
        yield
    if bundle:
        bundle.save()
