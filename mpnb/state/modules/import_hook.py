"""Takes each module's baseline as its import ends, in the kernel and in workers.

What an import does to other modules goes into their baselines, since a worker's import does the
same. To know which import did what, packages are compared at the start and the end of each *stage*.
A stage is an outermost import, each of the user's own modules, and each library that one of those
imports:

    import train          a stage: the outermost
        import utils      a stage: an own module
        import torch      a stage: a library that an own module imports
            import numpy  a part of torch's stage

A cell's imports of libraries often follow one another, with no other code between. Such a *series*
of stages is compared only at its two ends, and its effects are put down to all of them.

Three of importlib's functions are wrapped: `_find_and_load`, `_load_unlocked` and `_exec`. Their
replacements here must have the same names. An import statement that finds its module in
`sys.modules` reaches none of them.

Any thread may import, and each has its own stack of stages. The baseline's lock is taken as a stage
begins and ends, and is not held while the module runs.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mpnb.base import deferred, log
from mpnb.base.host import host
from mpnb.base.patching import as_importlib, patcher
from mpnb.namespace import ownership
from mpnb.namespace.cells import record
from mpnb.state import surroundings
from mpnb.state.modules import baseline, callers, exclusions, lookahead, strays, walk
from mpnb.state.modules.accessors import VARIABLES, module_dict
from mpnb.state.modules.baseline import Effect, Package
from mpnb.state.modules.changes import ABSENT, Change, Slot
from mpnb.state.modules.exclusions import package_of
from mpnb.state.modules.recording import Recording, Scope, everything

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from mpnb.base.patching import Stock

_bootstrap: ModuleType = importlib._bootstrap

_LOCK_TIMEOUT = 5  # Seconds. The thread that has the lock may be waiting for this import.
_SMALL_PACKAGE = 5000  # Objects. A larger one of the user's is imported as a library is.

# Listeners, which other parts of mpnb add and remove.
after_import: list[Callable[[], object]] = []  # When a stage's import has returned its module.
after_baseline: list[Callable[[], object]] = []  # Of new modules, before they are changed.
before_library: list[Callable[[str], object]] = []  # As the user's code begins to import one.
around_own_import: list[Callable[[str], AbstractContextManager[object]]] = []
around_stage: list[Callable[[Stage], AbstractContextManager[object]]] = []  # Entered last.
on_effect: list[Callable[[list[Change], Stage], object]] = []  # For each object that it changed.

# The history of this process's imports.
runs_again: collections.Counter[str] = collections.Counter()  # How often each module has.
_importing: set[int] = set()  # The threads that are in a stage.

# The clock ticks at each outermost stage. With these times, a worker lets an own module's import
# see only the changes that the kernel's import of it saw.
_clock = itertools.count(1)
imported_at: dict[str, int] = {}  # When each own module was imported.
changed_since: dict[Slot, int] = {}  # The first of those times at which a slot was found changed.


def _is_stdlib(package: Package) -> bool:
    return package.name in sys.stdlib_module_names


def _is_small_and_own(package: Package) -> bool:
    return package.is_own and package.size < _SMALL_PACKAGE


@dataclass(eq=False, repr=False)
class Stage:
    """The import of one module, with those that it imports in turn."""

    name: str
    is_own: bool
    is_by_user: bool  # Whether the user's own code asks for it, and not a library's or mpnb's.
    loaded: list[str] = field(default_factory=list)  # The modules that it has run so far.


class _ThreadImport(threading.local):
    """The outermost import that this thread is in."""

    depth = 0  # How many imports are nested, whether or not they are stages.
    importer = ""  # The package whose code began the outermost stage.
    recording: Recording | None = None
    time = 0  # By `_clock`.
    has_ended_a_stage = False  # So `after_import` is due.
    is_by_attribute = False  # The user's code asked a library for a name, which it imports lazily.
    awaited = ""  # The module with which the series is to go on.
    is_one_of_many = False  # See `importing_all`.

    def __init__(self) -> None:
        self.stages: list[Stage] = []  # Outermost first.
        self.series: list[Stage] = []  # Stages that have ended, and whose effects are not absorbed.


class _Switches:
    is_on = False
    compares_all = False  # See `compare_all_packages`.


_current = _ThreadImport()
_switches = _Switches()


def own_imports_under_way() -> list[str]:
    """Return the user's modules that this thread is importing, outermost first."""
    return [stage.name for stage in _current.stages if stage.is_own]


def is_in_own_import() -> bool:
    """Whether the innermost stage in this thread is one of the user's modules."""
    return bool(_current.stages) and _current.stages[-1].is_own


def lasting_tables() -> list[object]:
    """Return the state that must outlast a spare's reset, as the process's imports do."""
    return [strays.seen, _current, _importing, _switches]


def compare_all_packages() -> None:
    """From now on, compare every package around a library's lazy imports too.

    A process that is reset must not take what such an import did to a third package for a worker's
    change.
    """
    _switches.compares_all = True


def _run_safely(action: Callable[[Stage], None], stage: Stage) -> None:
    """Run `action` under the baseline's lock, and turn a failure into a warning.

    An import must neither hang nor fail for mpnb's sake. A module that is missed is found as a
    stray.
    """
    try:
        with contextlib.ExitStack() as held:
            if not baseline.lock.acquire(timeout=_LOCK_TIMEOUT):
                raise TimeoutError("another thread was comparing modules")
            held.callback(baseline.lock.release)
            try:
                action(stage)
            except KeyboardInterrupt:  # The module stays imported, so it still needs its baseline.
                action(stage)
                raise
    except Exception as error:
        strays.warn_of_unread(stage.name, error)


def _scope_of(stage: Stage) -> Scope:
    """Pick the packages that a stage may change. To compare all would slow small imports."""
    name = package_of(stage.name)
    importer = baseline.packages.get(_current.importer)
    if stage.is_own:
        return _is_small_and_own if own_imports_under_way() else everything
    is_kernels = _current.importer != "__main__" and _current.importer in exclusions.KERNEL_PACKAGES
    is_lazy = importer and not (
        importer.is_own or _current.is_by_attribute or _switches.compares_all
    )
    is_deferred = name == "mpnb" and not deferred.is_loaded()
    if not _current.stages and (is_kernels or is_lazy or is_deferred):
        return lambda package: package.name in (name, _current.importer)
    return _is_stdlib if name in sys.stdlib_module_names or name == "mpnb" else everything


def _absorb(scope: Scope, stage: Stage) -> None:
    """Make the changes that were recorded in a scope a part of the baseline, as this stage's."""
    assert _current.recording
    for package, of_object in _current.recording.take(scope):
        # Installed packages are not compared between one own module and the next, so what was
        # done to them is put down to the outermost.
        is_blurred = stage.is_own and not _is_small_and_own(package)
        maker = [*own_imports_under_way(), stage.name][0] if is_blurred else stage.name
        if walk.absorb(package, of_object, [*(each.name for each in _current.series), maker]):
            if stage.is_own:
                keys = [change.key for change in of_object]
                package.effects.append(
                    Effect(maker, of_object[0].owner, of_object[0].accessor, keys)
                )
            for listener in on_effect:
                listener(of_object, stage)


def _next_in_series(stage: Stage) -> str | None:
    """Return the module that a cell is sure to load straight after this stage, if there is one."""
    is_compared_whole = _current.series or _scope_of(stage) is everything
    if _current.stages or stage.is_own or host.in_worker or not is_compared_whole:
        return None
    frame, package = next(callers.frames(), (None, ""))
    is_statement = package == "__main__" and stage.name in sys.modules
    return lookahead.next_import(frame) if frame and is_statement else None


def _end_series() -> None:
    """End this thread's series, and absorb the effects of its stages."""
    last = _current.series.pop()
    try:
        # If another thread got to the awaited module first, the cell's own code may have run since.
        if _current.awaited == last.name or _current.awaited not in sys.modules:
            _absorb(everything, last)
    finally:
        drop_series()


def drop_series() -> None:
    """Give up this thread's series. Whatever has happened in it counts as a change."""
    if not _current.stages:
        _current.series, _current.awaited, _current.recording = [], "", None


def _begin(stage: Stage) -> None:
    """Start recording or, inside another stage, absorb that stage's effects so far."""
    if _current.stages and _current.recording:
        _absorb(_scope_of(stage), _current.stages[-1])
    else:
        if _current.series and (stage.is_own or stage.name != _current.awaited):
            _end_series()
        if not _is_another_importing():
            strays.note()
        _current.importer = callers.importer()
        _current.is_by_attribute = callers.is_by_attribute()
        _current.time = next(_clock)
        if stage.is_own or not (_current.is_one_of_many or _current.series):
            _current.recording = Recording(_scope_of(stage))
            for change in _current.recording.earlier if stage.is_own else ():
                changed_since.setdefault(change.slot, _current.time)
    if stage.is_own:
        imported_at[stage.name] = _current.time


def _end(stage: Stage) -> None:
    """Absorb a stage's effects, take the baseline of its new modules, and note who imported it."""
    if _current.recording and (awaited := _next_in_series(stage)):
        _current.awaited = awaited
        _current.series.append(stage)
    elif _current.series and not _current.stages:
        _current.series.append(stage)
        _end_series()
    elif _current.recording:
        _absorb(_scope_of(stage), stage)
    is_alone = not (_current.stages or _is_another_importing())
    new = dict.fromkeys([*stage.loaded, *(strays.unseen() if is_alone else ())])
    top = package_of(stage.name)
    if is_alone and top in baseline.packages:  # A library may put another module in its own place.
        new[top] = None
    walk.add(new)
    strays.seen.update(name for name in new if name in sys.modules)
    for action in after_baseline:
        action()
    if stage.name not in sys.modules or top == "mpnb":
        return
    importer = baseline.packages.get(_current.importer)
    if importer and not (importer.is_own or _current.stages):
        importer.lazy_imports[stage.name] = callers.names_in_use(importer.name)
        if _current.is_by_attribute:
            record.note_import(stage.name)
    elif _current.stages or importer or _current.importer == "__main__":
        record.note_import(stage.name)


def _is_stage(spec: ModuleSpec, *, is_own: bool) -> bool:
    """Whether this module's import is a stage, and not a part of the enclosing one."""
    if not (_switches.is_on and _current.depth):
        return False
    if not _current.stages:
        return True
    outer = _current.stages[-1]
    package = baseline.packages.get(package_of(spec.name))
    if is_own and package and package_of(outer.name) == package.name:
        return _is_small_and_own(package)
    return is_own or outer.is_own


@contextlib.contextmanager
def _staged(stage: Stage) -> Iterator[None]:
    """Run the body as a stage, and tell the listeners."""
    with contextlib.ExitStack() as stack:
        if not _current.stages:
            _importing.add(threading.get_ident())
            stack.callback(_importing.discard, threading.get_ident())
        for around in around_own_import if stage.is_own else ():
            stack.enter_context(around(stage.name))
        stack.enter_context(surroundings.of_import(stage.name))
        _run_safely(_begin, stage)
        is_noted = package_of(stage.name) not in sys.stdlib_module_names
        at_start = surroundings.current() if is_noted else None
        _current.stages.append(stage)
        try:
            if not stage.is_own:
                _announce(stage.name)  # What a listener imports is then a part of this stage.
            with contextlib.ExitStack() as inner:
                for around_it in around_stage:
                    inner.enter_context(around_it(stage))
                yield
        finally:
            _current.stages.pop()
            _current.has_ended_a_stage = True
            if at_start:
                if not stage.is_own:
                    surroundings.note_library_effects(at_start)
                top_level = [name for name in stage.loaded if "." not in name]
                surroundings.note([stage.name, *top_level], at_start)
            _run_safely(_end, stage)
            if not (_current.stages or _current.series):
                _current.recording = None


@contextlib.contextmanager
def importing_all(names: list[str]) -> Iterator[None]:
    """Let one comparison serve for several imports that have no other code between them.

    This is for a process in which no code of the user's has run since it was last compared.
    """
    lacking = [name for name in names if name not in sys.modules]
    recording = Recording(is_polled=True) if lacking else None
    _current.is_one_of_many = True
    try:
        yield
    finally:
        _current.is_one_of_many = False
        if recording:
            with baseline.lock:
                for package, of_object in recording.take():
                    walk.absorb(package, of_object, lacking[-1:])


def _find_and_load(stock: Stock, name: str, *rest: object) -> object:
    _current.depth += 1
    try:
        module = stock(name, *rest)
    except BaseException:
        if _current.series and not _current.stages:  # The awaited import has failed.
            _run_safely(lambda _: _end_series() if _current.series else None, _current.series[-1])
        raise
    finally:
        _current.depth -= 1
    if _current.has_ended_a_stage:
        _current.has_ended_a_stage = False
        for action in after_import:
            action()
    return module


def _load_unlocked(stock: Stock, spec: ModuleSpec) -> object:
    is_own = ownership.is_users_file(spec.name, spec.origin if spec.has_location else None)
    if spec.name in strays.seen:
        runs_again[spec.name] += 1
    is_stage = _is_stage(spec, is_own=is_own)
    stage = Stage(spec.name, is_own, callers.is_by_user()) if is_stage else None
    with _staged(stage) if stage else contextlib.nullcontext():
        module = stock(spec)
        if _current.stages:
            _current.stages[-1].loaded.append(spec.name)
    return module


def _announce(name: str) -> None:
    """Tell `before_library` of a library that the user's code is importing."""
    package = package_of(name)
    if package in sys.stdlib_module_names or package in exclusions.KERNEL_PACKAGES:
        return
    if callers.is_users(_current.importer) or _current.is_by_attribute:
        for listener in before_library:
            with log.ignoring(Exception, doing=f"announcing the import of {name}"):
                listener(name)


def _is_another_importing() -> bool:
    """Whether another thread is in a stage.

    If so, what is new in `sys.modules` may be that thread's, and is left for its import's end.
    """
    others = _importing - {threading.get_ident()}
    return bool(others and others & sys._current_frames().keys())  # A fork has no others.


def _exec(stock: Stock, spec: ModuleSpec, module: ModuleType) -> object:
    """Wrap `importlib.reload`. A worker imports the new text, so that is the baseline now."""
    runs_again[spec.name] += 1
    package = baseline.package_holding(module) if _switches.is_on and not _current.depth else None
    if package is None:
        return stock(spec, module)
    name = baseline.module_of(module)
    before = dict(module_dict(module))
    imported: Any = baseline.original(module, VARIABLES) or {}
    with baseline.lock:
        baseline.remove(package, {name})
    _current.depth += 1
    try:
        with _staged(Stage(name, package.is_own, callers.is_by_user(), [name])):
            result = stock(spec, module)
    finally:
        _current.depth -= 1
    # A reload keeps the variables that the new text does not assign. A fresh import lacks them.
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


def _hook(name: str, replacement: Callable[..., object]) -> None:
    """Replace one of importlib's functions. `replacement` is passed the stock one first."""
    stock = getattr(_bootstrap, name)

    @as_importlib
    def hooked(*arguments: object) -> object:
        return replacement(stock, *arguments)

    as_importlib(replacement)
    patcher.set(_bootstrap, name, hooked)


def install() -> None:
    """Hook importlib, and take the baseline of the modules that are imported already."""
    for replacement in _find_and_load, _load_unlocked, _exec:
        _hook(replacement.__name__, replacement)
    _switches.is_on = True
    patcher.record("the taking of baselines", _stop)
    new = [name for name in list(sys.modules) if name not in strays.seen]
    strays.seen.update(new)
    walk.add(new)


def _stop() -> None:
    _switches.is_on = False
