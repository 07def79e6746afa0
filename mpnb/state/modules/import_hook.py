"""Takes each module's baseline as its import ends.

What an import does to other modules goes into their baselines, since a worker's import does the
same. To know which import did what, they are compared at the start and the end of each *stage*: an
outermost import, each of the user's own modules, and each library that one of those imports. An
import statement that finds its module in `sys.modules` never gets here.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import importlib
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from mpnb.base import journal, log
from mpnb.base.errors import one_line
from mpnb.base.patching import as_importlib, patcher
from mpnb.namespace import ownership
from mpnb.namespace.cells import record
from mpnb.state import surroundings
from mpnb.state.modules import baseline, changes, exclusions, walk
from mpnb.state.modules.accessors import VARIABLES, Contents, module_dict
from mpnb.state.modules.baseline import Effect, Package, Part
from mpnb.state.modules.changes import ABSENT, Change, Slot
from mpnb.state.modules.exclusions import package_of

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from mpnb.base.patching import Stock

_bootstrap: Any = importlib._bootstrap

_SELDOM = 1 << 20
_PATIENCE = 5  # Seconds. The thread that has the lock may be waiting for this import.
_SMALL_PACKAGE = 5000  # Objects. A larger one of the user's is imported as a library is.

Scope = Callable[[Package], bool]

after_import: list[Callable[[], object]] = []
after_baseline: list[Callable[[], object]] = []  # Of new modules, before they are changed.
before_library: list[Callable[[str], object]] = []  # As the user's code begins to import one.
around_own_import: list[Callable[[str], AbstractContextManager[object]]] = []
around_stage: list[Callable[[Stage], AbstractContextManager[object]]] = []  # The innermost.
on_effect: list[Callable[[list[Change], Stage], object]] = []
strays: set[str] = set()  # In `sys.modules`, but not put there by an import.
# By one clock: when each own module was imported, and the first such moment to find a slot changed.
imported_at: dict[str, int] = {}
changed_since: dict[Slot, int] = {}
runs_again: collections.Counter[str] = collections.Counter()  # How often, for each module.
_clock = itertools.count(1)
_known: set[str] = set()
_importing: set[int] = set()  # Threads.


def _everything(_package: Package) -> bool:
    return True


def _is_stdlib(package: Package) -> bool:
    return package.name in sys.stdlib_module_names


def _is_small_and_own(package: Package) -> bool:
    return package.is_own and package.size < _SMALL_PACKAGE


class Recording:
    """The changes that are made to the packages in a scope from now on."""

    def __init__(self, scope: Scope = _everything, *, is_polled: bool = False) -> None:
        """With `is_polled`, nothing has changed since the packages were last compared."""
        self._scope = scope
        self._before: dict[Part, Contents] = {}
        self.earlier = [change for _, some in self.take(is_polled=is_polled) for change in some]

    def take(
        self, scope: Scope = _everything, *, is_polled: bool = False
    ) -> list[tuple[Package, list[Change]]]:
        """Those since the last call, for each object."""
        found = []
        with baseline.lock:
            for package in filter(scope, filter(self._scope, list(baseline.packages.values()))):
                for owner, accessor in (baseline.touched if is_polled else baseline.poll)(package):
                    part, now = (id(owner), accessor), accessor.read(owner)
                    before: Any = self._before.get(part, baseline.original(owner, accessor))
                    if some := changes.between(owner, accessor, before, now):
                        found.append((package, some))
                        self._before[part] = now
        return found


@dataclass
class Stage:
    """The import of one module, with those that it imports in turn."""

    name: str
    is_own: bool
    is_by_user: bool  # Whether the user's own code asks for it, and not a library's or mpnb's.
    loaded: list[str] = field(default_factory=list)


class _Import(threading.local):
    """The outermost one that this thread is in."""

    depth = 0
    importer = ""
    recording: Recording | None = None
    time = 0
    has_news = False
    is_by_attribute = False  # The user's code asked a library for a name, which it imports lazily.
    is_one_of_many = False

    def __init__(self) -> None:
        self.stages: list[Stage] = []


class _Switch:
    is_on = False
    has_put_off = False
    is_thorough = False


_import, _switch = _Import(), _Switch()


def own_imports_under_way() -> list[str]:
    """In this thread, outermost first."""
    return [stage.name for stage in _import.stages if stage.is_own]


def is_in_own_import() -> bool:
    """Whether the innermost stage in this thread is one of the user's modules."""
    return bool(_import.stages) and _import.stages[-1].is_own


def lasting_tables() -> list[object]:
    """What describes the process's imports, and must outlast a reset as they do."""
    return [_known, _import, _importing, _switch]


def forget_removed() -> None:
    """After modules have been taken out of `sys.modules`."""
    _known.intersection_update(sys.modules)


def compare_all_packages() -> None:
    """From now on, around a library's lazy imports too. A process that is reset must not take
    what they did to a third package for a worker's change."""
    _switch.is_thorough = True


def _callers() -> Iterator[tuple[FrameType, str]]:
    """The frames that led to this import, innermost first, each with its package."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = package_of(frame.f_globals.get("__name__"))
        if package not in ("importlib", "mpnb", "contextlib"):
            yield frame, package


def _importer() -> str:
    return next((package for _, package in _callers()), "")


def _is_users(package: str) -> bool:
    return package == "__main__" or ownership.is_users(package)


def _is_by_user() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (
            frame.f_globals is not globals()
            and package_of(frame.f_globals.get("__name__")) != "importlib"
        ):
            return ownership.is_users_frame(frame)
    return False


def _is_by_attribute() -> bool:
    """Whether the user's code has only named an attribute, as `from library import Model` does."""
    in_libraries = list(itertools.takewhile(lambda each: not _is_users(each[1]), _callers()))
    return bool(in_libraries) and in_libraries[-1][0].f_code.co_name == "__getattr__"


def _names_in_use(package: str) -> set[str]:
    """By the functions of this package that are running."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (f for f in frames if package_of(f.f_globals.get("__name__")) == package)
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


def _never_failing(action: Callable[[Stage], None], stage: Stage) -> None:
    """An import must neither hang nor fail for mpnb's sake. What is missed is found as a stray."""
    try:
        with contextlib.ExitStack() as held:
            if not baseline.lock.acquire(timeout=_PATIENCE):
                raise TimeoutError("another thread was comparing modules")
            held.callback(baseline.lock.release)
            try:
                action(stage)
            except KeyboardInterrupt:  # The module stays imported, so it still needs its baseline.
                action(stage)
                raise
    except Exception as error:
        why = f"it could not be read as it was imported ({one_line(error)})."
        journal.finding(
            "state_not_sent",
            f"Workers may not get changes to {stage.name}: {why}",
            "make them in a cell that starts with %%spawn_safe --setup",
        )


def _scope_of(stage: Stage) -> Scope:
    """What an import may change. To compare every package would slow the many small ones."""
    name, importer = package_of(stage.name), baseline.packages.get(_import.importer)
    if stage.is_own:
        return _is_small_and_own if own_imports_under_way() else _everything
    is_kernels = _import.importer != "__main__" and _import.importer in exclusions.KERNEL_PACKAGES
    is_lazy = importer and not (importer.is_own or _import.is_by_attribute or _switch.is_thorough)
    if not _import.stages and (is_kernels or is_lazy):
        return lambda package: package.name in (name, _import.importer)
    return _is_stdlib if name in sys.stdlib_module_names or name == "mpnb" else _everything


def _absorb(scope: Scope, stage: Stage) -> None:
    assert _import.recording
    for package, some in _import.recording.take(scope):
        # Installed packages are not compared between one own module and the next.
        is_blurred = stage.is_own and not _is_small_and_own(package)
        maker = [*own_imports_under_way(), stage.name][0] if is_blurred else stage.name
        if walk.absorb(package, some, maker):
            if stage.is_own:
                keys = [change.key for change in some]
                package.effects.append(Effect(maker, some[0].owner, some[0].accessor, keys))
            for listener in on_effect:
                listener(some, stage)


def _begin(stage: Stage) -> None:
    if _import.stages and _import.recording:
        _absorb(_scope_of(stage), _import.stages[-1])
    else:
        if not _is_another_importing():
            _note_strays()
        _import.importer, _import.is_by_attribute = _importer(), _is_by_attribute()
        _import.time = next(_clock)
        if stage.is_own or not _import.is_one_of_many:
            _import.recording = Recording(_scope_of(stage))
            for change in _import.recording.earlier if stage.is_own else ():
                changed_since.setdefault(change.slot, _import.time)
    if stage.is_own:
        imported_at[stage.name] = _import.time


def _end(stage: Stage) -> None:
    if _import.recording:
        _absorb(_scope_of(stage), stage)
    is_alone = not (_import.stages or _is_another_importing())
    new = dict.fromkeys([*stage.loaded, *(_unknown() if is_alone else ())])
    top = package_of(stage.name)
    if is_alone and top in baseline.packages:  # A library may put another module in its own place.
        new[top] = None
    walk.add(new)
    _known.update(name for name in new if name in sys.modules)
    for action in after_baseline:
        action()
    if stage.name not in sys.modules:
        return
    importer = baseline.packages.get(_import.importer)
    if importer and not (importer.is_own or _import.stages):
        importer.lazy_imports[stage.name] = _names_in_use(importer.name)
        if _import.is_by_attribute:
            record.note_import(stage.name)
    elif _import.stages or importer or _import.importer == "__main__":
        record.note_import(stage.name)


def _is_stage(spec: ModuleSpec, *, is_own: bool) -> bool:
    if not (_switch.is_on and _import.depth):
        return False
    if not _import.stages:
        return True
    outer, package = _import.stages[-1], baseline.packages.get(package_of(spec.name))
    if is_own and package and package_of(outer.name) == package.name:
        return _is_small_and_own(package)
    return is_own or outer.is_own


@contextlib.contextmanager
def _staged(stage: Stage) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not _import.stages:
            _importing.add(threading.get_ident())
            stack.callback(_importing.discard, threading.get_ident())
        for around in around_own_import if stage.is_own else ():
            stack.enter_context(around(stage.name))
        stack.enter_context(surroundings.of_import(stage.name))
        _never_failing(_begin, stage)
        if not stage.is_own:
            stack.enter_context(_fewer_collections())
            _announce(stage.name)
        is_noted = package_of(stage.name) not in sys.stdlib_module_names
        then = surroundings.current() if is_noted else None
        _import.stages.append(stage)
        try:
            with contextlib.ExitStack() as inner:
                for around_it in around_stage:
                    inner.enter_context(around_it(stage))
                yield
        finally:
            _import.stages.pop()
            _import.has_news = True
            if then and not stage.is_own:
                surroundings.note_library_effects(then)
            if then:
                surroundings.note([stage.name, *(n for n in stage.loaded if "." not in n)], then)
            _never_failing(_end, stage)
            if not _import.stages:
                _import.recording = None


@contextlib.contextmanager
def importing_all(names: list[str]) -> Iterator[None]:
    """Around imports with no other code between them, so that one comparison serves for all.

    It is for a process in which no code of the user's has run since it was last compared.
    """
    lacking = [name for name in names if name not in sys.modules]
    recording = Recording(is_polled=True) if lacking else None
    _import.is_one_of_many = True
    try:
        yield
    finally:
        _import.is_one_of_many = False
        if recording:
            with baseline.lock:
                for package, some in recording.take():
                    walk.absorb(package, some, lacking[-1])


def _find_and_load(stock: Stock, name: str, *rest: Any) -> Any:
    _import.depth += 1
    try:
        module = stock(name, *rest)
    finally:
        _import.depth -= 1
    if _import.has_news:
        _import.has_news = False
        for action in after_import:
            action()
    return module


def _load_unlocked(stock: Stock, spec: ModuleSpec) -> Any:
    is_own = ownership.is_users_file(spec.name, spec.origin if spec.has_location else None)
    if spec.name in _known:
        runs_again[spec.name] += 1
    is_stage = _is_stage(spec, is_own=is_own)
    stage = Stage(spec.name, is_own, _is_by_user()) if is_stage else None
    with _staged(stage) if stage else contextlib.nullcontext():
        module = stock(spec)
        if _import.stages:
            _import.stages[-1].loaded.append(spec.name)
    return module


def _announce(name: str) -> None:
    package = package_of(name)
    if package in sys.stdlib_module_names or package in exclusions.KERNEL_PACKAGES:
        return
    if _is_users(_import.importer) or _import.is_by_attribute:
        for listener in before_library:
            with log.ignoring(Exception, doing=f"announcing the import of {name}"):
                listener(name)


def _is_another_importing() -> bool:
    """Then what is new in `sys.modules` may be that thread's, and is left for its import's end."""
    others = _importing - {threading.get_ident()}
    return bool(others and others & sys._current_frames().keys())  # A fork leaves them behind.


def _unknown() -> set[str]:
    """The new modules, but for those that are still being imported."""

    def is_whole(name: str) -> bool:
        module = sys.modules.get(name)
        spec = module_dict(module).get("__spec__") if issubclass(type(module), ModuleType) else None
        return not getattr(spec, "_initializing", False)

    return set(filter(is_whole, [*itertools.filterfalse(_known.__contains__, sys.modules)]))


def _note_strays() -> None:
    new = _unknown()
    _known.update(new)
    strays.update(new)


def catch_up() -> None:
    """Take in the modules that came, went or ran again without an import statement."""
    with baseline.lock:
        _note_strays()
        for package in baseline.own_packages():
            if names := _replaced(package):
                baseline.remove(package, names)
                walk.add(names)
        if late := [name for name in strays if _is_unwatched(name)]:
            walk.add(late)
            for package in baseline.own_packages():
                package.late |= package.modules.keys() & late
        strays.intersection_update([name for name in strays if _is_unwatched(name)])


def _replaced(package: Package) -> set[str]:
    return {
        name
        for name, (module, spec) in package.modules.items()
        if sys.modules.get(name) is not module or module_dict(module).get("__spec__") is not spec
    }


def _is_unwatched(name: str) -> bool:
    module = sys.modules.get(name)
    if module is None or package_of(name) in exclusions.KERNEL_PACKAGES:
        return False
    is_cell = issubclass(type(module), ModuleType) and "__notebook_names__" in module_dict(module)
    return not (is_cell or baseline.is_placed(id(module)))


def _exec(stock: Stock, spec: ModuleSpec, module: ModuleType) -> Any:
    """`importlib.reload`. A worker imports the new text, so that is the baseline now."""
    runs_again[spec.name] += 1
    package = baseline.package_holding(module) if _switch.is_on and not _import.depth else None
    if package is None:
        return stock(spec, module)
    name, before = baseline.module_of(module), dict(module_dict(module))
    imported: Any = baseline.original(module, VARIABLES) or {}
    with baseline.lock:
        baseline.remove(package, {name})
    _import.depth += 1
    try:
        with _staged(Stage(name, package.is_own, _is_by_user(), [name])):
            result = stock(spec, module)
    finally:
        _import.depth -= 1
    # It keeps the variables that its new text does not assign.
    assigned = _names_at_top_level(spec) or imported.keys()
    kept = {key for key, value in before.items() if module_dict(module).get(key) is value}
    left_over = kept - set(assigned) - VARIABLES.machinery
    with baseline.lock:
        baseline.correct(module, VARIABLES, dict.fromkeys(left_over, ABSENT))
    return result


def _names_at_top_level(spec: ModuleSpec) -> tuple[str, ...]:
    with log.ignoring(Exception, doing=f"reading the code of {spec.name}"):
        return tuple(spec.loader.get_code(spec.name).co_names)  # type: ignore[union-attr]
    return ()


def _hook(name: str, replacement: Callable[..., Any]) -> None:
    stock = getattr(_bootstrap, name)

    @as_importlib
    def hooked(*arguments: Any) -> object:
        return replacement(stock, *arguments)

    as_importlib(replacement)
    patcher.set(_bootstrap, name, hooked)


def install() -> None:
    for replacement in _find_and_load, _load_unlocked, _exec:
        _hook(replacement.__name__, replacement)
    _switch.is_on = True
    patcher.record("the taking of baselines", _stop)
    new = [name for name in list(sys.modules) if name not in _known]
    _known.update(new)
    walk.add(new)


def _stop() -> None:
    _switch.is_on = False
