"""Takes each module's baseline as its import ends.

What an import does to other modules goes into their baselines, since a worker's import does the
same. An import statement that finds its module in `sys.modules` never gets here.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from mpnb.base import journal, log
from mpnb.base.errors import one_line
from mpnb.base.patching import Stock, patcher
from mpnb.namespace import ownership
from mpnb.namespace.cells import record
from mpnb.state.modules import baseline, changes, exclusions
from mpnb.state.modules.baseline import Package
from mpnb.state.modules.changes import Change
from mpnb.state.modules.facets import VARIABLES, Facet, module_dict

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_bootstrap: Any = importlib._bootstrap

_SELDOM = 1 << 20
_PATIENCE = 5  # Seconds. The thread that has the lock may be waiting for this import.

after_import: list[Callable[[], object]] = []
before_library: list[Callable[[str], object]] = []  # As the user's code begins to import one.
strays: set[str] = set()  # In `sys.modules`, but not put there by an import.
_known: set[str] = set()
_importing: set[int] = set()  # Threads.


class Recording:
    """The changes that are made to some packages from now on."""

    def __init__(self, packages: list[Package] | None) -> None:
        """None is for all of them, even those that are imported later."""
        self._packages = packages
        with baseline.lock:
            self._before = {(id(o), facet): facet.read(o) for _, o, facet in self._changed()}

    def _changed(self) -> Iterator[tuple[Package, object, Facet]]:
        for package in (
            list(baseline.packages.values()) if self._packages is None else self._packages
        ):
            yield from ((package, owner, facet) for owner, facet in package.poll())

    def changes(self) -> list[tuple[Package, list[Change]]]:
        found = []
        with baseline.lock:
            for package, owner, facet in self._changed():
                before: Any = self._before.get((id(owner), facet), baseline.original(owner, facet))
                if some := changes.between(owner, facet, before, facet.read(owner)):
                    found.append((package, some))
        return found


class _Import(threading.local):
    """The outermost one that this thread is in."""

    depth = 0
    is_in_library = False
    importer = ""
    recording: Recording | None = None
    loaded: list[str]
    at_end: contextlib.ExitStack | None = None


class _Switch:
    is_on = False
    has_put_off = False


_import, _switch = _Import(), _Switch()


def _importer(frame: FrameType | None) -> str:
    while frame and exclusions.package_of(frame.f_globals.get("__name__")) in ("importlib", "mpnb"):
        frame = frame.f_back
    return exclusions.package_of(frame.f_globals.get("__name__")) if frame else ""


def _names_in_use(package: str) -> set[str]:
    """By the functions of this package that are running."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (f for f in frames if exclusions.package_of(f.f_globals.get("__name__")) == package)
    return {name for frame in own for name in frame.f_code.co_names}


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """A library's import makes little garbage, and each full collection would walk the baseline."""
    young, middle, old = gc.get_threshold()
    if old >= _SELDOM:  # Another thread's import has seen to it.
        yield
        return
    gc.set_threshold(young, middle, _SELDOM)
    try:
        yield
    finally:
        _switch.has_put_off = True
        young, middle, now = gc.get_threshold()
        gc.set_threshold(young, middle, old if now >= _SELDOM else now)


def collect_if_due() -> None:
    """As a cell ends, so that what its imports put off does not fall on the first pool."""
    if _switch.has_put_off:
        _switch.has_put_off = False
        [[] for _ in range(min(gc.get_threshold()[0], 10_000) + 100)]  # Python decides.


def _never_failing(action: Callable[..., None], name: str, *rest: Any) -> None:
    """An import must neither hang nor fail for mpnb's sake. What is missed is found as a stray."""
    try:
        with contextlib.ExitStack() as held:
            if not baseline.lock.acquire(timeout=_PATIENCE):
                raise TimeoutError("another thread was comparing modules")
            held.callback(baseline.lock.release)
            try:
                action(name, *rest)
            except KeyboardInterrupt:  # The module stays imported, so it still needs its baseline.
                action(name, *rest)
                raise
    except Exception as error:
        why = f"it could not be read as it was imported ({one_line(error)})."
        journal.finding(
            "state_not_sent",
            f"Workers may not get changes to {name}: {why}",
            "make them in a cell that starts with %%spawn_safe --setup",
        )


def _begin(name: str) -> None:
    """To check every package would slow a library's lazy imports, which seldom reach further."""
    if not _is_another_importing():
        _note_strays()
    importer = _import.importer = _importer(sys._getframe())
    package = baseline.packages.get(importer)
    affected: Iterable[Package | None] = baseline.packages.values()
    if (package and not package.is_own) or (
        importer != "__main__" and importer in exclusions.KERNEL_PACKAGES
    ):
        affected = {package, baseline.packages.get(exclusions.package_of(name))}
    _import.recording, _import.loaded = Recording(list(filter(None, affected))), []


def _end(name: str, recording: Recording) -> None:
    effects = recording.changes()
    new = dict.fromkeys([*_import.loaded, *(() if _is_another_importing() else _unknown())])
    baseline.add(new)
    _known.update(new)
    for package, some in effects:
        baseline.absorb(package, some, name)
    if name not in sys.modules:
        return
    importer = baseline.packages.get(_import.importer)
    if importer and not importer.is_own:
        importer.lazy_imports[name] = _names_in_use(importer.name)
    elif _import.importer == "__main__" or (importer and effects):
        record.note_import(name)


def _find_and_load(stock: Stock, name: str, *rest: Any) -> Any:
    _import.depth += 1
    try:
        return stock(name, *rest)
    finally:
        try:
            if _import.depth == 1 and (at_end := _import.at_end):
                recording, _import.recording, _import.at_end = _import.recording, None, None
                with at_end:
                    if recording:
                        _never_failing(_end, name, recording)
        finally:
            _import.depth -= 1
        if not _import.depth:
            for action in after_import:
                action()


def _load_unlocked(stock: Stock, spec: ModuleSpec) -> Any:
    if _switch.is_on and _import.depth and not _import.at_end:
        _import.at_end = contextlib.ExitStack()
        _import.at_end.callback(_importing.discard, threading.get_ident())
        _importing.add(threading.get_ident())
        _never_failing(_begin, spec.name)
        if not ownership.is_users_file(spec.name, spec.origin):
            _import.at_end.enter_context(_fewer_collections())
    was_in_library = _import.is_in_library
    if before_library and not (was_in_library or ownership.is_users_file(spec.name, spec.origin)):
        _import.is_in_library = True
        _announce(spec.name)
    try:
        module = stock(spec)
    finally:
        _import.is_in_library = was_in_library
    if _import.recording:
        _import.loaded.append(spec.name)
    return module


def _announce(name: str) -> None:
    package = exclusions.package_of(name)
    if package in sys.stdlib_module_names or package in exclusions.KERNEL_PACKAGES:
        return
    if _import.importer == "__main__" or ownership.is_users(_import.importer):
        for listener in before_library:
            with log.ignoring(Exception, doing=f"announcing the import of {name}"):
                listener(name)


def _is_another_importing() -> bool:
    """Then what is new in `sys.modules` may be that thread's, and is left for its import's end."""
    others = _importing - {threading.get_ident()}
    return bool(others and others & sys._current_frames().keys())  # A fork leaves them behind.


def _unknown() -> set[str]:
    """But for those that another thread is still importing, which it will see to."""

    def is_whole(name: str) -> bool:
        module = sys.modules.get(name)
        spec = module_dict(module).get("__spec__") if issubclass(type(module), ModuleType) else None
        lock = _bootstrap._module_locks.get(name, lambda: None)()
        is_ours = lock is None or lock.owner == threading.get_ident()
        return is_ours or not getattr(spec, "_initializing", False)

    return set(filter(is_whole, [*itertools.filterfalse(_known.__contains__, sys.modules)]))


def _note_strays() -> None:
    new = _unknown()
    _known.update(new)
    strays.update(new)


def catch_up() -> None:
    """With modules that came, went or ran again without an import statement."""
    with baseline.lock:
        _note_strays()
        again: list[str] = []
        for package in list(baseline.packages.values()):
            if package.is_own and (names := _replaced(package)):
                baseline.remove(package, names)
                again += names
        baseline.add(again)
        if strays:
            baseline.add(strays, late=True)
            strays.intersection_update([name for name in strays if _is_unwatched(name)])


def _replaced(package: Package) -> set[str]:
    return {
        name
        for name, (module, spec) in package.modules.items()
        if sys.modules.get(name) is not module or module_dict(module).get("__spec__") is not spec
    }


def _is_unwatched(name: str) -> bool:
    module = sys.modules.get(name)
    if module is None or exclusions.package_of(name) in exclusions.KERNEL_PACKAGES:
        return False
    is_cell = issubclass(type(module), ModuleType) and "__notebook_names__" in module_dict(module)
    return not (is_cell or baseline.is_placed(id(module)))


def _exec(stock: Stock, spec: ModuleSpec, module: ModuleType) -> Any:
    """`importlib.reload`. A worker imports the new text, so that is the baseline now."""
    before = dict(module_dict(module)) if issubclass(type(module), ModuleType) else {}
    result = stock(spec, module)
    if _switch.is_on and (place := baseline.place_of(module)) and not _import.depth:
        with baseline.lock:
            baseline.remove(place.package, {place.key})
            baseline.add([place.key])
            # It keeps the variables that its new text does not assign.
            now = VARIABLES.read(module)
            assigned = {
                k: v
                for k, v in now.items()
                if before.get(k, changes.ABSENT) is not v or _is_imported(v, place.key)
            }
            baseline.correct([(module, VARIABLES, assigned)])
    return result


def _is_imported(value: object, module: str) -> bool:
    """Whether it is a constant, or something from elsewhere."""
    place = baseline.place_of(value)
    return place is None or place.owner is not sys.modules[module]


def _disguised(function: Callable[..., Any]) -> Any:
    """Tracebacks, and warnings that name the importer, skip frames that have this file name."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def _hook(name: str, replacement: Callable[..., Any]) -> None:
    stock = getattr(_bootstrap, name)

    @_disguised
    def hooked(*arguments: Any) -> object:
        return replacement(stock, *arguments)

    _disguised(replacement)
    patcher.set(_bootstrap, name, hooked)


def install() -> None:
    for replacement in _find_and_load, _load_unlocked, _exec:
        _hook(replacement.__name__, replacement)
    _switch.is_on = True
    patcher.record("the taking of baselines", rest)
    new = [name for name in list(sys.modules) if name not in _known]
    _known.update(new)
    baseline.add(new, late=True)


def is_on() -> bool:
    return _switch.is_on


def rest() -> None:
    """Stop taking baselines. A process that can start no workers has no use for them."""
    _switch.is_on = False
