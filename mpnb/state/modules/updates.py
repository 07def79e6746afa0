"""Gives each of a worker's modules the kernel's changes, as soon as it has been imported.

An update holds all of one module's changes since its import, and replaces the one before. The
worker writes only what is new in it, and leaves alone any slot that it has changed itself.

`deliver` runs after imports and after unpacking. It asks the kernel for the updates that the worker
turns out to need, compares imports, and applies what is due. A package's updates are applied whole
or not at all.

The messages that carry updates are defined here too. The kernel's `sender` makes them.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from mpnb.base import log
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.base.messages import Request
from mpnb.state import hashes, imports, settings
from mpnb.state.modules import (
    addresses,
    baseline,
    changes,
    import_hook,
    native_state,
    outlines,
    setups,
)
from mpnb.state.modules.accessors import VARIABLES, Accessor, Contents
from mpnb.state.modules.addresses import Address
from mpnb.state.modules.baseline import Part
from mpnb.state.modules.changes import ABSENT, UNKNOWN, Change
from mpnb.state.modules.exclusions import package_of
from mpnb.state.receiver import Manifest, receiver

NEVER = sys.maxsize  # A time that is later than any other.


class Content(NamedTuple):
    """What has changed in one variable, attribute or container. A list has the one key None."""

    put: list[tuple[Any, Any]]
    dropped: list[object]
    order: list[object] | None = None  # Of all the keys, if some have moved.


class Edit(NamedTuple):
    """One unit of changes, as a worker is sent it."""

    owner: Address
    accessor: Accessor
    name: str | None  # Of the variable or attribute. None for a container.
    content: Content | None  # None if it is as it was when the worker was forked.
    since: int = NEVER  # The first of the user's imports that saw it, by `import_hook`'s clock.
    until: str | None = None  # The module or setup cell that makes it for itself, if it is run.
    expects: tuple[object, ...] = ()  # Keys by which to know the worker's own table.


class Update(NamedTuple):
    """All the changes to one module."""

    imports: list[str]  # The modules to import first.
    edits: list[Edit]


class Values(list[Content]):
    """The contents that hold objects. They are a pickle of their own, which outlasts an update."""


class Notice(NamedTuple):
    """Tells a worker that a module has an update, which need not be unpickled to know that."""

    pickled: int  # The key of the update's pickle. A newer one has a higher key.
    values: tuple[int, ...]  # The keys of the `Values` that it refers to.
    after: frozenset[str]  # The `%%spawn_safe` cells that make definitions which it holds.


class Catalogue(NamedTuple):
    """What a manifest says of modules."""

    sender: tuple[int, int]  # Its key in `senders`.
    notices: dict[str, Notice]  # By module.
    unsent: set[str]  # Packages and modules that nothing has shown to be needed.
    to_compare: dict[str, int]  # Modules, each with its package's count of corrections.
    imported_at: dict[str, int]  # When the kernel imported each own module.


class FetchModules(Request[Manifest]):
    """A worker's request for the updates that it needs, with what it has to report."""

    needed: list[str]  # Packages and modules.
    differences: dict[str, list[outlines.Difference]]
    failures: dict[str, str]  # Packages whose updates could not be applied, with the reasons.


class _Overwrite(Accessor):
    """Gives an array, a tensor, a frame or a long container the kernel's contents.

    If that cannot be done in place, the kernel's copy takes the object's slot in its holder.
    """

    def read(self, owner: object) -> Contents:
        return {None: owner}

    def put(self, owner: object, key: object, value: object) -> None:
        if native_state.overwrite(owner, value) or not (place := baseline.place_of(owner)):
            return
        holder, accessor, name = place
        if isinstance(contents := accessor.read(holder), list):
            contents[name] = value
            name, value = None, contents
        accessor.put(holder, name, value)


DATA = _Overwrite("data")


@dataclass
class _Given:
    """What this worker has been given of one object."""

    owner: Any
    accessor: Accessor
    expected: Contents  # What it holds, unless the worker has changed it itself.
    slots: dict[Any, Any] = field(default_factory=dict)  # The kernel's values, or `ABSENT`.
    edits: dict[str | None, Edit] = field(default_factory=dict)  # By `Edit.name`.
    is_reordered: bool = False

    def edit_of(self, key: Any) -> Edit | None:
        return self.edits.get(key if self.accessor.is_named else None)

    def until_of(self, key: object) -> str | None:
        """Return the module or setup cell that makes this slot's value for itself, if any."""
        edit = self.edit_of(key)
        return edit.until if edit else None

    def own_changes(self) -> list[Change]:
        """Return the changes that the worker has made itself."""
        now = self.accessor.read(self.owner)
        found = changes.between(self.owner, self.accessor, self.expected, now)
        return [change for change in found if not change.moved]

    def own_keys(self) -> set[object]:
        return {change.key for change in self.own_changes()}

    def as_imported(self, keys: Collection[object]) -> dict[object, object]:
        """Return what to write to put these slots back as the import left them, or `UNKNOWN`."""
        before = baseline.original(self.owner, self.accessor) if keys else None
        if isinstance(before, list):
            return {key: list(map(baseline.dereference, before)) for key in keys}
        if self.accessor is native_state.CACHE:
            return {key: [] for key in keys}
        if before is None or self.is_native:
            return dict.fromkeys(keys, UNKNOWN)
        return {key: baseline.dereference(before.get(key, ABSENT)) for key in keys}

    @property
    def is_native(self) -> bool:
        return self.accessor is DATA or self.accessor in native_state.of_instances(type(self.owner))

    def write(self, slots: dict[object, object]) -> None:
        """Write these slots, and expect them from now on. `ABSENT` removes and `UNKNOWN` skips."""
        owner, accessor = self.owner, self.accessor
        slots = {key: value for key, value in slots.items() if value is not UNKNOWN}
        for key, value in slots.items():
            if value is ABSENT:
                accessor.drop(owner, key)
            else:
                accessor.put(owner, key, value)
        if not slots:
            return
        if self.is_native or isinstance(self.expected, list):
            self.expected = accessor.read(owner)
        else:
            written = [Change(owner, accessor, key, None, new) for key, new in slots.items()]
            self.expected = changes.applied(self.expected, written)

    def current(self, keys: Any) -> dict[object, object]:
        """Return what these slots hold now, in the form that `write` takes."""
        now = self.accessor.read(self.owner)
        return {key: now if isinstance(now, list) else now.get(key, ABSENT) for key in keys}


class _State:
    """What this worker knows of its parent's modules, and how far it has followed them."""

    def __init__(self) -> None:
        self.catalogue = Catalogue((0, 0), {}, set(), {}, {})
        self.notices: dict[str, Notice] = {}  # By module, the newest.
        self.applied: dict[str, int] = {}  # By module, the key of the last update applied.
        self.given: dict[str, dict[Part, _Given]] = {}  # By module.
        self.asked: set[str] = set()  # The names in `Catalogue.unsent` that it has asked for.
        self.compared: dict[str, object] = {}  # Modules, with the spec that each had then.
        self.failed: set[str] = set()  # Packages whose updates could not be applied.
        self.ran: set[str] = set()  # The `%%spawn_safe` cells that have run.
        self.branched: set[int] = set()  # Keys of `Values` whose generators have their own streams.
        self.pid = os.getpid()  # What a worker forks by itself shares its channel, and cannot ask.
        self.is_busy = False  # It is in `deliver`, which an update's imports would call again.
        self.is_in_setup = False
        self.has_begun = False  # See `note_started`.


if TYPE_CHECKING:

    class Sender(Protocol):
        """What a forked worker uses of its sender, whose module imports this one."""

        def inherited(self, module: str) -> list[list[changes.Change]]: ...


_state = _State()  # `begin` resets it for each worker.
# The senders that have had workers forked. Such a worker asks its copy what changes it inherited.
senders: weakref.WeakValueDictionary[tuple[int, int], Sender] = weakref.WeakValueDictionary()


# Applying one package's updates.


def _given_for(parts: dict[Part, _Given], owner: object, accessor: Accessor) -> _Given:
    """Return the record of one object among `parts`, and add it if it is new."""
    if (id(owner), accessor) not in parts:
        parts[id(owner), accessor] = _Given(owner, accessor, addresses.as_imported(owner, accessor))
    return parts[id(owner), accessor]


def _given_in(module: str) -> dict[Part, _Given]:
    """Return the records of one module's objects. A forked worker begins with what it inherited."""
    if module not in _state.given:
        parts = _state.given[module] = {}
        sender = senders.get(_state.catalogue.sender)
        for of_object in sender.inherited(module) if sender else ():
            given = _given_for(parts, of_object[0].owner, of_object[0].accessor)
            given.slots |= {change.key: change.new for change in of_object}
            given.expected = changes.applied(given.expected, of_object)
            given.is_reordered |= any(change.moved for change in of_object)
    return _state.given[module]


def _has_run(name: str | None) -> bool:
    return name in _state.ran or name in import_hook.imported_at


def _is_counterpart(edit: Edit, owner: object) -> bool:
    """Whether `owner` is this worker's version of the table that the edit is for.

    An import can pick up an object that was used before it. The same address may then lead to
    another object here, such as the default that all its class's instances share.
    """
    return not edit.expects or set(addresses.as_imported(owner, edit.accessor)) >= set(edit.expects)


def _reorder(given: _Given, order: list[object]) -> None:
    now: Any = given.accessor.read(given.owner)
    order = [key for key in order if key in now]
    if list(filter(set(order).__contains__, now)) != order:
        given.write(dict.fromkeys(order, ABSENT))
        given.write({key: now[key] for key in order})


def _apply(module: str, update: Update, undo: contextlib.ExitStack) -> None:
    """Apply one module's update, and push onto `undo` what would take it back."""
    for name in update.imports:
        imports.import_quietly(name)
    parts = _given_in(module)
    edits: dict[Part, list[Edit]] = {part: [] for part in parts}
    # Attributes first: a key's hash may depend on them.
    for edit in sorted(update.edits, key=lambda edit: not edit.accessor.is_named):
        owner = addresses.resolve(edit.owner)
        if _is_counterpart(edit, owner):
            _given_for(parts, owner, edit.accessor)
            edits.setdefault((id(owner), edit.accessor), []).append(edit)
    for part, its_edits in edits.items():
        _apply_to(parts[part], its_edits, undo)


def _apply_to(given: _Given, edits: list[Edit], undo: contextlib.ExitStack) -> None:
    """Make one object hold what these edits say, in place of what earlier ones said."""
    wanted: dict[Any, Any] = {}
    made_here: set[object] = set()
    for edit in edits:
        if edit.content is None:
            wanted |= {k: v for k, v in given.slots.items() if edit.name in (None, k)}
        else:
            slots = dict.fromkeys(edit.content.dropped, ABSENT) | dict(edit.content.put)
            if _has_run(edit.until):
                made_here.update(slots)
            else:
                wanted.update(slots)
    # Slots that are no longer changed go back to what the import made.
    writes = given.as_imported(given.slots.keys() - wanted.keys() - made_here)
    writes |= {k: v for k, v in wanted.items() if not changes.same(given.slots.get(k, UNKNOWN), v)}
    if writes and _state.has_begun:
        for key in given.own_keys():
            writes.pop(key, None)
    if not given.is_native:
        undo.callback(given.write, given.current(writes))
    given.write(writes)
    given.slots, given.edits = wanted, {edit.name: edit for edit in edits}
    if orders := [edit.content.order for edit in edits if edit.content and edit.content.order]:
        for order in orders:
            _reorder(given, order)
        given.is_reordered = True
    elif given.is_reordered and all(edit.content for edit in edits):  # It has been changed back.
        imported = addresses.as_imported(given.owner, given.accessor)
        _reorder(given, list(dict.fromkeys([*imported, *wanted])))
        given.is_reordered = False


def _load(notice: Notice) -> Update:
    """Unpickle an update, and give the random generators that it copied their own streams."""
    update: Update = receiver.load(notice.pickled)
    for key in set(notice.values) - _state.branched:
        _state.branched.add(key)
        _, objects = receiver.loaded[key]
        for value in objects:
            if not baseline.is_placed(id(value)):
                native_state.give_own_stream(value)
    return update


def _deliver_package(package: str, modules: list[str]) -> None:
    """Apply the updates of these modules, whole or not at all. Report a failure to the kernel."""
    import_time = min(map(_imported_at, import_hook.own_imports_under_way()), default=NEVER)
    try:
        updates = {module: _load(_state.notices[module]) for module in modules}
        if package in addresses.unresolved:
            raise addresses.unresolved.pop(package)
        if import_time != NEVER and not all(map(_has_its_imports, updates.values())):
            return
        # An own module that is being imported must see only what the kernel's import of it saw.
        earlier = {module: _until(import_time, update) for module, update in updates.items()}
        is_whole = all(len(earlier[m].edits) == len(updates[m].edits) for m in modules)
        with contextlib.ExitStack() as undo:
            for module, update in earlier.items():
                if is_whole:
                    _state.applied[module] = _state.notices[module].pickled
                if is_whole or module not in _state.applied:
                    _apply(module, update, undo)
            undo.pop_all()
    except Exception as error:
        _state.failed.add(package)
        _ask(FetchModules([], {}, {package: one_line(error)}))


def _has_its_imports(update: Update) -> bool:
    return all(map(sys.modules.__contains__, update.imports))


def _until(time: int, update: Update) -> Update:
    """Return the part of an update that the kernel had made by this time of its imports' clock."""
    return update._replace(edits=[edit for edit in update.edits if edit.since <= time])


def _imported_at(module: str) -> int:
    return _state.catalogue.imported_at.get(module, 0)


# Finding what is due.


def _is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and baseline.is_placed(id(module))


def _ask(request: FetchModules) -> None:
    with log.ignoring(OSError, EOFError, doing="asking for a module's changes"):
        receiver.request(request)


def _unasked() -> list[str]:
    """Return the imported modules and packages whose updates this worker has yet to ask for."""
    unsent = _state.catalogue.unsent - _state.asked
    return [name for name in unsent if name in baseline.packages or _is_imported(name)]


def _uncompared() -> list[str]:
    names = filter(_is_imported, _state.catalogue.to_compare)
    return [name for name in names if _state.compared.get(name) is not _spec(name)]


def _compare() -> None:
    """Compare new imports with the kernel's, and report the differences."""
    to_compare, names = _state.catalogue.to_compare, _uncompared()
    if not (names and host.ask):
        return
    _state.compared |= {name: _spec(name) for name in names}
    with log.ignoring(OSError, EOFError, doing="comparing imports"):
        if news := outlines.compare(host.ask(outlines.FetchOutlines(names)), to_compare):
            _ask(FetchModules([], news, {}))


def _spec(name: str) -> object:
    package = baseline.packages.get(package_of(name))
    return package.modules.get(name, (None, None))[1] if package else None


def _due() -> dict[str, list[str]]:
    """Return, by package, the modules that have an update which can be applied now."""
    found: dict[str, list[str]] = {}
    for module, notice in list(_state.notices.items()):
        if _state.applied.get(module) == notice.pickled or package_of(module) in _state.failed:
            continue
        is_ready = _is_imported(module) and notice.after <= _state.ran
        if is_ready and not receiver.is_loading(notice.pickled):
            found.setdefault(package_of(module), []).append(module)
    return found


def deliver() -> None:
    """Bring up to date the modules that have been imported."""
    imports.offer_submodules()
    if receiver.is_running_steps and not _state.is_in_setup:
        return  # A `%%spawn_safe` cell may be about to register what an update holds already.
    # Avoid the lock if nothing is due: this thread may be in an import that its holder awaits.
    if _state.pid != os.getpid() or not (_unasked() or _uncompared() or _due()):
        return
    with receiver.unpacking():
        if _state.is_busy:
            return
        _state.is_busy = True
        try:
            _deliver_due()
        finally:
            _state.is_busy = False


def _deliver_due() -> None:
    count = -1
    while count != len(sys.modules):  # An update may import more.
        count = len(sys.modules)
        if needed := _unasked():
            _state.asked.update(needed)
            _ask(FetchModules(needed, {}, {}))
        _compare()
        for package, modules in _due().items():
            _deliver_package(package, modules)


def expect(catalogue: Catalogue | None) -> None:
    """Take note of a manifest. One that was made before a worker's request may come after it."""
    if catalogue is None:
        return
    _state.catalogue = catalogue
    for module, notice in catalogue.notices.items():
        if notice.pickled >= _state.notices.get(module, notice).pickled:
            _state.notices[module] = notice
    receiver.pinned = {notice.pickled for notice in _state.notices.values()}


def begin(*, forked: bool) -> None:
    """Make this process's modules follow its parent's."""
    _State.__init__(_state)
    if forked:  # It has the parent's own imports, so there is nothing to compare or ask for.
        _state.compared = {
            n: spec for p in baseline.packages.values() for n, (_, spec) in p.modules.items()
        }
        _state.asked = set(baseline.packages)
    receiver.on_manifest[:] = [expect]
    import_hook.after_import[:] = receiver.after_unpacking[:] = [deliver]
    if _accept_effect not in import_hook.on_effect:
        import_hook.on_effect.append(_accept_effect)
    if _as_in_the_kernel not in import_hook.around_own_import:
        import_hook.around_own_import.append(_as_in_the_kernel)
    imports.on_reload[:] = [_reload]


def note_started() -> None:
    """From now on, a slot that differs from what it was given is the worker's own change."""
    _state.has_begun = True


def given_slots() -> set[changes.Slot]:
    """The variables, attributes and containers that the kernel's updates have written to."""
    return {
        (id(given.owner), given.accessor, key if given.accessor.is_named else None)
        for parts in _state.given.values()
        for given in parts.values()
        for key in given.slots
    }


def made_by_worker(found: list[Change]) -> list[Change]:
    """Return what this worker itself has done to these slots, after any of the kernel's updates."""
    own = []
    for of_object in changes.by_object(found):
        first = of_object[0]
        if given := _state.given.get(baseline.module_of(first.owner), {}).get(first.part):
            keys = {change.key for change in of_object}
            own += [change for change in given.own_changes() if change.key in keys]
        else:
            own += of_object
    return own


def not_imported() -> set[str]:
    """The modules whose changes this worker can pass on only once it has imported them itself."""
    catalogue = _state.catalogue
    names = {*imports.own_modules(), *_state.notices, *catalogue.to_compare, *catalogue.unsent}
    return names - sys.modules.keys()


# Code that runs after modules have been given their changes, and must not undo them.


def _all_given() -> list[_Given]:
    return [
        given for parts in _state.given.values() for given in parts.values() if not given.is_native
    ]


def _accept(of_object: list[Change]) -> None:
    """Expect these changes, which an import or a setup cell made here as it did in the kernel.

    They are not to be taken for the worker's own.
    """
    for given in _all_given():
        if given.owner is of_object[0].owner and given.accessor is of_object[0].accessor:
            given.expected = changes.applied(given.expected, of_object)


def _accept_effect(of_object: list[Change], _stage: import_hook.Stage) -> None:
    _accept(of_object)


@contextlib.contextmanager
def _keeping_given(name: str) -> Iterator[None]:
    """Write the kernel's changes again after this module or cell has run.

    They came after it ran in the kernel, so they win. Those that only stood in for it are dropped.
    """
    kept = []
    for given in _all_given():
        final = [key for key in given.slots if given.until_of(key) is None]
        kept.append((given, given.current(final)))
    try:
        yield
    finally:
        for given, slots in kept:
            now = given.current(slots)
            given.write({key: value for key, value in slots.items() if now[key] is not value})
        for given in _all_given():
            given.slots = {k: v for k, v in given.slots.items() if given.until_of(k) != name}


@contextlib.contextmanager
def _as_in_the_kernel(module: str) -> Iterator[None]:
    """Let an own module's import see only the changes that the kernel's import of it saw."""
    is_outermost = not import_hook.own_imports_under_way()
    with contextlib.ExitStack() as stack:
        if is_outermost:
            stack.enter_context(settings.kept())
        stack.enter_context(_keeping_given(module))
        for given in _all_given():
            later = []
            for key in given.slots.keys() - given.own_keys():
                if not (edit := given.edit_of(key)):
                    continue
                came_later = is_outermost and not edit.until and edit.since > _imported_at(module)
                if came_later or edit.until == module:
                    later.append(key)
            given.write(given.as_imported(later))
        yield
        hashes.watch(module)


@contextlib.contextmanager
def running_cell(name: str, *, is_setup: bool) -> Iterator[None]:
    """Wrap a worker's run of a `%%spawn_safe` cell, so that it does not undo the updates.

    Those that are due are applied first, since a setup may need what was configured.
    """
    if not (is_setup or _state.has_begun or _state.given):
        yield
        _state.ran.add(name)
        return
    _state.is_in_setup = is_setup
    try:
        deliver()
        effects = setups.Effects()
        with _keeping_given(name):
            yield
            effects.end()
            for of_object in effects.changes().values():
                owner, accessor = of_object[0].owner, of_object[0].accessor
                _given_for(_given_in(baseline.module_of(owner)), owner, accessor)
                _accept(of_object)
        if is_setup:  # For the sake of workers of its own.
            setups.effects[name] = effects
        _state.ran.add(name)
    finally:
        _state.is_in_setup = False


def _reload(name: str) -> None:
    """Reload a module that the kernel has run again. What this worker set in it stays."""
    module, parts = sys.modules[name], _given_in(name)
    given = _given_for(parts, module, VARIABLES)
    own = given.current(given.own_keys())
    del _state.given[name]
    _state.applied.pop(name, None)
    importlib.reload(module)
    for key, value in own.items():
        if value is not ABSENT:
            given.accessor.put(module, key, value)
