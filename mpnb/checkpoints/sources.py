"""Digests the files of the user's own modules, without importing any of them."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from mpnb.namespace import identity, ownership, syntax


class Source(NamedTuple):
    digest: str
    imports: frozenset[str]  # Names that may be of modules.
    edited_at: float


def _find(name: str) -> ModuleSpec | None:
    if (module := sys.modules.get(name)) is not None and ownership.file_of(module):
        spec: ModuleSpec | None = identity.module_dict(module).get("__spec__")
        return spec
    parent, _, last = name.rpartition(".")
    if not parent:
        return PathFinder.find_spec(name) if name.isidentifier() else None
    folders = (spec := _find(parent)) and spec.submodule_search_locations
    return PathFinder.find_spec(last, list(folders)) if folders else None


def of_module(name: str) -> Source | None:
    """Return the digest and the imports of one of the user's modules, or None for any other."""
    spec = _find(name)
    if not (spec and spec.origin and spec.has_location):
        return None
    if not ownership.is_users_file(name, spec.origin):
        return None
    try:
        status = os.stat(spec.origin)
        package = name if spec.submodule_search_locations else name.rpartition(".")[0]
        return _read(spec.origin, package, status.st_mtime, status.st_size)
    except OSError:  # It has been deleted, or is in an archive. The code that was loaded counts.
        return None


@functools.lru_cache(maxsize=4096)
def _read(file: str, package: str, edited_at: float, _size: int) -> Source:
    data = Path(file).read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):  # Its import gives them.
            tree = ast.parse(data)
    except (SyntaxError, ValueError):  # Compiled code, or a file that is half edited.
        return Source(hashlib.sha256(data).hexdigest()[:32], frozenset(), edited_at)
    imports = {package}
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | syntax.Definition) and ast.get_docstring(node):
            del node.body[0]
        elif isinstance(node, ast.Import):
            imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                imports.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
    digest = hashlib.sha256(ast.dump(tree).encode()).hexdigest()[:32]
    return Source(digest, frozenset(imports), edited_at)
