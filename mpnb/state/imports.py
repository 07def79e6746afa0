"""Workers import what the cells imported, from the same files, as those files were."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from mpnb.base import log
from mpnb.base.host import host
from mpnb.base.patching import patcher
from mpnb.namespace import identity, scripts
from mpnb.namespace.cells import record
from mpnb.namespace.ownership import file_of, is_users
from mpnb.namespace.used_names import UsedNames
from mpnb.system.quick_imports import quick_imports

_MAX_SOURCE = 1 << 20


class Location(NamedTuple):
    file: str
    folders: list[str] | None
    source: bytes | None  # Only if the file no longer holds what the notebook is running.


class _Sighting(NamedTuple):
    spec: Any
    location: Location
    version: tuple[int, int] | None


_seen: set[str] = set()
_needed: dict[str, None] = {}
_script_sources: dict[str, bytes] = {}
_users_modules: dict[str, _Sighting] = {}


def _version(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _sight(name: str) -> None:
    module = sys.modules[name]
    namespace = identity.module_dict(module)
    spec, file = namespace.get("__spec__"), os.path.abspath(file_of(module) or "")
    if "__notebook_names__" in namespace or not (spec and spec.name == name):
        return
    source, version = None, _version(file)
    if type(spec.loader) is SourceFileLoader and version and version[1] < _MAX_SOURCE:
        with contextlib.suppress(OSError), open(file, "rb") as text:
            source = text.read()
    elif type(spec.loader) not in (SourceFileLoader, ExtensionFileLoader):
        return
    folders = spec.submodule_search_locations
    location = Location(file, folders and list(map(os.path.abspath, folders)), source)
    _users_modules[name] = _Sighting(spec, location, version)
    record.revision += 1  # No `import` may have shown it, as with `%%cython`.


def watch_modules() -> None:
    """Note the user's modules as soon as they are imported or reloaded, before any edit."""
    if len(_seen) != len(sys.modules):
        new = set(sys.modules) - _seen
        _seen.intersection_update(sys.modules)
        _seen.update(new)
        for name in filter(is_users, new):
            _sight(name)
    for name, sighting in list(_users_modules.items()):
        if (
            not is_users(name)
            or identity.module_dict(sys.modules[name]).get("__spec__") is not sighting.spec
        ):
            del _users_modules[name]
            if is_users(name):
                _sight(name)


def own_modules() -> list[str]:
    return list(_users_modules.keys() | _finder.locations.keys())


def own_sources() -> list[bytes]:
    sources = [source for _, (_, _, source), _ in list(_users_modules.values()) if source]
    return sources + list(_script_sources.values())


def _read_scripts() -> None:
    """A script's imports count as the cells' do."""
    for script in scripts.known():
        file = script.namespace.get("__file__")
        if script.prefix not in _script_sources and isinstance(file, str):
            _script_sources[script.prefix] = b""
            with (
                log.ignoring(OSError, SyntaxError, ValueError, doing=f"reading {file}"),
                open(file, "rb") as text,
            ):
                source = _script_sources[script.prefix] = text.read(_MAX_SOURCE)
                record.read_imports(ast.parse(source))


def _locations() -> dict[str, Location]:
    watch_modules()
    found = {}
    for name, (_, location, version) in list(_users_modules.items()):
        unchanged = _version(location.file) == version
        found[name] = location._replace(source=None) if unchanged else location
    return found


def imported() -> list[str]:
    """In the cells' order. A module bound some other way, as by `importlib`, comes last."""
    _read_scripts()
    names = dict(record.imports)
    for name, value in list(host.main_namespace.items()):
        if type(value) is ModuleType and name not in host.hidden and name[:2] != "__":
            names[value.__name__] = None
    return [name for name in names if identity.is_importable_module(name)]


def note_needed(name: str) -> None:
    """A module that workers must import to be given its package's changes."""
    _needed[name] = None


def libraries() -> list[str]:
    """The installed modules that the cells import, directly or through the user's own."""
    names = dict.fromkeys(imported())
    for own in list(_users_modules):
        for value in list(getattr(sys.modules.get(own), "__dict__", {}).values()):
            if type(value) is ModuleType:
                names[value.__name__] = None
            elif identity.is_definition(value) and identity.is_importable(value):
                names[value.__module__] = None
    packages = {name.partition(".")[0] for name in names}
    names |= {name: None for name in list(_needed) if name.partition(".")[0] in packages}
    installed = (name for name in names if file_of(sys.modules.get(name)))
    return [name for name in installed if not is_users(name) and not name.startswith("mpnb")]


class Plan(NamedTuple):
    path: list[str]
    locations: dict[str, Location]
    modules: list[str]
    used_names: UsedNames
    main: dict[str, str]  # Under `python -m`, relative imports need `__package__`.

    def __call__(self) -> None:
        """In the worker."""
        sys.path[:] = self.path
        host.main_namespace.update(self.main)
        _finder.locations.update(self.locations)
        # Behind the patches' hook, which must see the import of an editable torch too.
        position = sys.meta_path.index(patcher) + 1 if patcher in sys.meta_path else 0
        patcher.insert("the finder of the user's modules", lambda: sys.meta_path, position, _finder)
        for folder in self.path:  # A warm worker may have listed it before a module was added.
            sys.path_importer_cache.pop(folder, None)
        record.imports, record.used_names = dict.fromkeys(self.modules), self.used_names
        with quick_imports():
            for name in self.modules:
                import_quietly(name)


def put(name: str, module: ModuleType) -> None:
    sys.modules[name] = module


def import_quietly(name: str) -> None:
    """A module that fails here matters only if it is used, and then it fails again."""
    if name in sys.modules:
        return
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # Stops a script with no main guard from starting workers for ever.
    try:
        with log.ignoring(Exception, SystemExit, doing=f"importing {name}"):
            importlib.import_module(name)
    finally:
        del process._inheriting


def plan() -> Plan:
    path, namespace = [p for p in sys.path if isinstance(p, str)], host.main_namespace
    main = {n: namespace[n] for n in ("__package__", "__doc__") if type(namespace.get(n)) is str}
    return Plan(path, _locations(), imported(), record.used_names, main)


class _AsItWas(SourceFileLoader):
    source = b""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _Finder:
    """Finds the user's modules where the notebook did, whatever `sys.path` has become."""

    def __init__(self) -> None:
        self.locations: dict[str, Location] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (location := self.locations.get(name)) is None:
            return None
        loader = None
        if location.source is not None and target is None:
            loader = _AsItWas(name, location.file)
            loader.source = location.source
        return importlib.util.spec_from_file_location(
            name, location.file, loader=loader, submodule_search_locations=location.folders
        )


_finder = _Finder()
