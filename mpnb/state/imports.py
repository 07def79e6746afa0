"""Has workers import what the cells imported, from the same files, as those files were.

`plan` gathers the list of libraries, and what `own_files` has noted of the user's modules, into a
`Plan`, which is a worker's first step. The worker imports the libraries at once, and the user's
modules when its work needs them, through `_Finder`.
"""

from __future__ import annotations

import ast
import importlib
import importlib.util
import itertools
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from mpnb.base import log
from mpnb.base.host import host
from mpnb.base.messages import Request
from mpnb.base.patching import patcher
from mpnb.namespace import identity, scripts
from mpnb.namespace.cells import record
from mpnb.namespace.ownership import file_of, is_users
from mpnb.state import hashes, module_sources, own_files, surroundings, write_guard
from mpnb.state.module_sources import ModuleSource
from mpnb.state.own_files import Location
from mpnb.system.quick_imports import quick_imports

_CLUSTER_CLIENTS = re.compile(
    r"(distributed|dask\.distributed|dask_(jobqueue|kubernetes|gateway|cloudprovider)|coiled)\b"
)


# These describe the imports of the whole process, so they last as long as it does.
_needed: dict[str, None] = {}  # What `note_needed` has been given, in order.
_scripts_read: set[str] = set()  # By prefix.
on_reload: list[Callable[[str], object]] = []  # In a worker: called for what the parent reloaded.


def own_modules() -> list[str]:
    return list(own_files.noted.keys() | _finder.locations.keys())


def _read_scripts() -> None:
    """Record the imports of each script that has been run, which count as the cells' do."""
    for script in scripts.known():
        file = script.namespace.get("__file__")
        if script.prefix not in _scripts_read and isinstance(file, str):
            _scripts_read.add(script.prefix)
            with (
                log.ignoring(OSError, SyntaxError, ValueError, doing=f"reading {file}"),
                open(file, "rb") as text,
            ):
                record.read_imports(ast.parse(text.read(own_files.MAX_SOURCE)))


def _imported() -> list[str]:
    """Return the modules that the cells imported, in the cells' order.

    A module that was bound some other way, as by `importlib`, comes last.
    """
    _read_scripts()
    names = dict(record.imports)
    for name, value in list(host.main_namespace.items()):
        if type(value) is ModuleType and name not in host.hidden and name[:2] != "__":
            names[value.__name__] = None
    return [name for name in names if identity.is_importable_module(name)]


def note_needed(names: Iterable[str]) -> None:
    """Record modules that workers must import to be given their packages' changes."""
    _needed.update(dict.fromkeys(names))


def libraries() -> list[str]:
    """Return the installed modules that the cells import, directly or through the user's own."""
    names = dict.fromkeys(_imported())
    packages = {name.partition(".")[0] for name in names}
    names |= {name: None for name in list(_needed) if name.partition(".")[0] in packages}
    installed = (name for name in names if file_of(sys.modules.get(name)))
    return [name for name in installed if not is_users(name) and not name.startswith("mpnb")]


def _is_imported_at_start(name: str) -> bool:
    """Whether a worker imports a module as it starts.

    The user's modules wait until the work needs them, but for extensions, whose effects cannot be
    seen.
    """
    return not is_users(name) or not (file_of(sys.modules[name]) or "").endswith((".py", ".pyc"))


def is_installed(name: str) -> bool:
    """Whether a top-level module, imported or not, is here and yet cannot be sent as source."""
    if name in sys.modules and not identity.is_importable_module(name):
        return False
    is_here = name in sys.modules or importlib.util.find_spec(name) is not None
    is_cell = name in sys.modules and hasattr(sys.modules[name], "__notebook_names__")
    return is_here and not is_cell and module_sources.read(name, b"") is None


def is_made_by_hand(name: str) -> bool:
    """Whether something that is in `sys.modules` without an import is no part of a library."""
    top, module = name.partition(".")[0], sys.modules.get(name)
    if not top.isidentifier() or top.startswith("_"):
        return False
    is_librarys = top != name and identity.is_importable_module(top) and not is_users(top)
    return not is_librarys or not issubclass(type(module), ModuleType)


class Plan(NamedTuple):
    """The step that gives a worker the notebook's `sys.path` and imports."""

    path: list[str] | None  # None for a worker on a cluster, which keeps its machine's.
    locations: dict[str, Location]
    modules: list[str]
    surroundings: dict[str, surroundings.Difference]
    kernels_hash: int
    main: dict[str, str]  # Under `python -m`, relative imports need `__package__`.
    to_fetch: frozenset[str] = frozenset()  # On a cluster: the top-level names to ask for.

    def __call__(self) -> None:
        """In the worker: import the libraries, and reload what the parent has reloaded."""
        if self.path is not None:
            sys.path[:] = self.path
        _finder.to_fetch = self.to_fetch
        host.main_namespace.update(self.main)
        outdated = [
            name for name, new in self.locations.items() if _run_of(name) not in (None, new.run)
        ]
        _finder.locations.update(self.locations)
        for name in self.locations:
            _finder.packages.update(itertools.accumulate(name.split(".")[:-1], "{}.{}".format))
        hashes.adopt(self.kernels_hash)
        surroundings.of_parent = self.surroundings
        patcher.insert("the finder of the user's modules", lambda: sys.meta_path, 0, _finder)
        for folder in sys.path:  # A warm worker may have listed it before a module was added.
            sys.path_importer_cache.pop(folder, None)
        record.imports = dict.fromkeys(self.modules)
        with quick_imports():
            for name in self.modules:
                import_ahead(name)
        for name in outdated:
            _finder.reloading = name
            for reload in on_reload:
                reload(name)


def _run_of(name: str) -> tuple[int, int] | None:
    """Which of the parent's runs of a module this worker has repeated or inherited, if any."""
    if name not in sys.modules:
        return None
    if location := _finder.locations.get(name):
        return location.run
    noted = own_files.noted.get(name)
    return noted.location.run if noted and noted.location.run[0] != os.getpid() else None


def offer_submodules() -> None:
    """In a worker: let an attribute such as `project.settings` import that submodule.

    The notebook has imported it, so code that works there may use it with no `import`.
    """
    for name in _finder.packages & sys.modules.keys():
        namespace = getattr(sys.modules[name], "__dict__", {})
        if getattr(inner := namespace.get("__getattr__"), "__module__", None) != __name__:
            namespace["__getattr__"] = _submodule_getter(name, inner)


def _submodule_getter(
    package: str, inner: Callable[[str], object] | None
) -> Callable[[str], object]:
    def get(name: str) -> object:
        if (full := f"{package}.{name}") in _finder.locations or full in _finder.packages:
            return importlib.import_module(full)
        if inner:
            return inner(name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get


def import_ahead(name: str) -> None:
    """Import a library that no task has asked for, unless that would change the user's files."""
    write_guard.import_ahead(name, import_quietly)


def put(name: str, module: ModuleType) -> None:
    sys.modules[name] = module


def import_quietly(name: str) -> None:
    """Import a module, and ignore a failure. That matters only on use, when it fails again."""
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
    """In the kernel: describe the imports as they are now."""
    path, namespace = [p for p in sys.path if isinstance(p, str)], host.main_namespace
    main = {n: namespace[n] for n in ("__package__", "__doc__") if type(namespace.get(n)) is str}
    locations = own_files.locations() | _finder.locations
    modules = list(filter(_is_imported_at_start, _imported()))
    differences = surroundings.differences()
    return Plan(path, locations, modules, differences, hashes.kernels(), main, _finder.to_fetch)


def plan_for_cluster() -> Plan:
    """In the kernel: describe the imports for workers that cannot see this machine's files."""
    local = plan()
    own = {name.partition(".")[0] for name in local.locations} | module_sources.names_on_path()
    return local._replace(
        path=None,
        locations={name: place._replace(source=None) for name, place in local.locations.items()},
        # The cluster's client takes a second to import, and is of no use to a worker.
        modules=[name for name in local.modules if not _CLUSTER_CLIENTS.match(name)],
        surroundings=surroundings.differences_for_cluster(),
        to_fetch=frozenset(own),
    )


class FetchModule(Request[ModuleSource | None]):
    """A cluster worker's request for the source of one of the user's modules."""

    name: str

    def answer(self) -> ModuleSource | None:
        if host.on_cluster and host.ask:  # This is such a worker, and has started its own.
            return host.ask(self)
        noted = own_files.noted.get(self.name)
        return module_sources.read(self.name, noted.location.source if noted else None)


class _SavedSourceLoader(SourceFileLoader):
    """Runs the source that the notebook imported, and not what the file holds now."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _Finder:
    """Finds the user's modules where the notebook did, whatever `sys.path` has become."""

    def __init__(self) -> None:
        self.locations: dict[str, Location] = {}
        self.packages: set[str] = set()  # That hold any of those.
        self.to_fetch = frozenset[str]()
        self.reloading = ""  # The module that is being run again because the notebook's was.

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if host.ask and name.partition(".")[0] in self.to_fetch:
            source = host.ask(FetchModule(name))
            return source and module_sources.spec_for(name, source)
        if (location := self.locations.get(name)) is None:
            return None
        loader = None
        if location.source is not None and (target is None or name == self.reloading):
            self.reloading = ""
            loader = _SavedSourceLoader(name, location.file)
            loader.source = location.source
        return importlib.util.spec_from_file_location(
            name, location.file, loader=loader, submodule_search_locations=location.folders
        )


_finder = _Finder()
