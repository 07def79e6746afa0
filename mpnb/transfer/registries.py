"""Notebook definitions that a library's class or registry holds.

A worker's import makes the registry afresh, without them. `cells` notes each site where a library
was shown a definition, `nooks` finds where that library keeps things, and what they hold of the
notebook's is put in the same place in the worker. Nothing is registered a second time.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import gc
import itertools
import linecache
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.base.errors import one_line
from mpnb.base.host import host
from mpnb.transfer import cell_modules, classes, identity, imports, paths
from mpnb.transfer.cells import BASE, DECORATOR, SOUNDS_LIKE_REGISTERING, Path, Site, record
from mpnb.transfer.nooks import CONTAINERS, Nook, Search, home_of, is_dispatcher
from mpnb.transfer.packer import can_cross

# By the name of a function that extends a class without being told which.
IMPLIED_SUBJECTS: dict[str, Path] = {}

_LEFT_ALONE = {"IPython", "ipykernel", "ipywidgets", "traitlets", "mpnb", "ray", "distributed"}
_LARGE = 1000  # Of a larger container only the newest entries are looked at.
_DEPTH, _BREADTH = 4, 40

# Kinds of holder.
_CONTAINER, _VARIABLE, _ATTRIBUTES = "container", "variable", "attributes"
_REGISTER, _SUBCLASSES = "register", "subclasses"


class Holder(NamedTuple):
    kind: str
    nook: Nook


_found: dict[Site, tuple[int, list[Holder]]] = {}
_received: dict[Holder, Any] = {}  # In a worker. They keep subclasses alive, and go on to its own.


# Which holders a site leads to.


def _locate(path: Path) -> Nook | None:
    if path[0] != "__main__":
        return Nook(path[0], path[1:]) if identity.is_importable_module(path[0]) else None
    name, rest = path[1], path[2:]
    value = host.main_namespace.get(name)
    if isinstance(value, ModuleType):
        return _locate((value.__name__, *rest)) if value.__name__ != "__main__" else None
    if home := home_of(value):
        return home.then(*rest)
    for module in (full[:-2] for full in record.facts.imports if full.endswith(".*")):
        if value is not None and getattr(sys.modules.get(module), name, None) is value:
            return Nook(module, (name, *rest))
    return None


def _class_at(path: Path) -> type | None:
    with contextlib.suppress(Exception):
        nook = _locate(path)
        value = nook.value() if nook else identity.look_up(host.main_namespace, ".".join(path[1:]))
        if issubclass(type(value), type):
            return value  # type: ignore[no-any-return]
    return None


def _search(nook: Nook, depth: int) -> Search:
    return Search(nook.module.partition(".")[0], 4 if imports.is_users(nook.module) else depth)


def _searched(search: Search) -> list[Holder]:
    found = {
        _VARIABLE: search.variables,
        _CONTAINER: search.containers,
        _ATTRIBUTES: search.classes,
    }
    return [Holder(kind, nook) for kind, nooks in found.items() for nook in nooks]


def _is_third_party(nook: Nook) -> bool:
    package = nook.module.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in _LEFT_ALONE


def _holders_of_subclasses(base: type) -> Iterator[Holder]:
    homes = [(cls, home) for cls in base.__mro__ if (home := home_of(cls))]
    homes = [(cls, home) for cls, home in homes if _is_third_party(home)]
    meta = base if issubclass(base, type) else type(base)  # It may have been `metaclass=`.
    hooks = [(cls, "__init_subclass__") for cls, _ in homes]
    hooks += [(cls, name) for cls in meta.__mro__ for name in ("__new__", "__init__")]
    for owner, name in hooks:
        if name in vars(owner) and (home := home_of(owner)) and _is_third_party(home):
            search = _search(home, 1)
            for on in dict.fromkeys([home, *(nearest for _, nearest in homes[:1])]):
                search.call(home.then(name), vars(owner)[name], on)
            yield from _searched(search)
    for _, home in homes:
        if imports.is_users(home.module):
            source = linecache.getlines(sys.modules[home.module].__file__ or "")
            if any("__subclasses__" in line for line in source):
                yield Holder(_SUBCLASSES, home)


def _holders_at(site: Site) -> Iterator[Holder]:
    if site.how == BASE:
        if base := _class_at(site.receiver):
            yield from _holders_of_subclasses(base)
        return
    nook = _locate(site.receiver)
    if nook is None or nook.module.partition(".")[0] in _LEFT_ALONE:
        return
    name, receiver = site.receiver[-1], nook.value()
    if site.how == DECORATOR and issubclass(type(receiver), type) and _is_third_party(nook):
        yield Holder(_ATTRIBUTES, nook)  # A class that takes the function as a method.
    if not (SOUNDS_LIKE_REGISTERING(name) or imports.is_users(nook.module)):
        return
    owner = getattr(receiver, "__self__", None)
    if isinstance(owner, functools.singledispatchmethod):
        yield Holder(_REGISTER, nook.then("__self__", "dispatcher"))
    elif (
        is_dispatcher(nook.owner.value())
        or getattr(receiver, "__func__", 0) is abc.ABCMeta.register
    ):
        yield Holder(_REGISTER, nook.owner)
    else:
        search = _search(nook, 3)
        search.call(nook, receiver)
        if not identity.is_definition(receiver) and owner is None:
            search.call(nook.then("__call__"), receiver.__call__)
        yield from _searched(search)
        for subject in filter(None, [*site.subjects, IMPLIED_SUBJECTS.get(name)]):
            if home := home_of(_class_at(subject)):
                yield Holder(_ATTRIBUTES, home)


def _holders(after: int) -> Iterator[Holder]:
    for site, order in list(record.sites.items()):
        if order <= after:
            continue
        if _found.get(site, (None,))[0] != order:
            holders: list[Holder] = []
            with contextlib.suppress(Exception):  # The line may never have run, or be a mistake.
                holders.extend(_holders_at(site))
            # The cell that is running may not have got to that line.
            is_final = not record.running or order < record.running[0].order
            _found[site] = order if is_final else -1, holders
        yield from _found[site][1]
    yield from _received if after < 0 else ()


# What they hold.


def _is_large(value: Any) -> bool:
    return issubclass(type(value), (*CONTAINERS, tuple)) and len(value) > _LARGE


def _definition_in(value: Any) -> Any:
    """A function or a class of the notebook's that is this value, or not far inside it."""
    level = [value]
    for _ in range(_DEPTH + 1):
        inner: list[Any] = []
        for part in level[:_BREADTH]:
            kind = type(part)
            if kind is FunctionType:
                if part.__globals__ is host.main_namespace:
                    return part
                inner += [*(part.__closure__ or ()), *vars(part).values()]
            elif (cls := part if issubclass(kind, type) else kind).__module__ == "__main__":
                return cls
            elif not (issubclass(kind, type | ModuleType) or _is_large(part)):
                inner += gc.get_referents(part)
        if not (level := [part for part in inner if type(part) not in paths.ATOMS]):
            break
    return None


class _Picker:
    """Picks the entries that are due before the cell modules run, or those that are due after."""

    def __init__(self, late: bool) -> None:
        self.late, self._modules = late, cell_modules.current()

    def __call__(self, entry: Any) -> bool:
        if type(entry) in paths.ATOMS or (definition := _definition_in(entry)) is None:
            return False
        for module in self._modules:
            if _was_made_by(module, definition):
                # The worker runs that cell's decorators itself, but its calls only with `--setup`.
                return self.late and not module.setup and definition.__name__ in record.handed_over
        return not self.late


def _was_made_by(module: Any, definition: Any) -> bool:
    if type(definition) is not FunctionType:
        return definition.__qualname__.partition(".")[0] in module.names
    files = [code.co_filename for code in getattr(module, "statements", ())[:1]]
    return definition.__code__.co_filename in (files or [getattr(module, "filename", None)])


def _entries(container: Any, pick: _Picker) -> list[Any]:
    """Each with its key or its place."""
    if isinstance(container, dict):
        newest = list(itertools.islice(reversed(dict.items(container)), _LARGE))
        return [(key, value) for key, value in newest[::-1] if pick(key) or pick(value)]
    first = 0 if isinstance(container, set) else max(0, len(container) - _LARGE)
    numbered = enumerate(list(itertools.islice(container, first, first + _LARGE)), first)
    return [(index, entry) for index, entry in numbered if pick(entry)]


def _is_assignable(value: Any) -> bool:
    """A library's own object that merely holds a definition must stay the one that it is."""
    return (
        callable(value) or hasattr(type(value), "__get__") or type(value).__module__ == "__main__"
    )


def _descendants(cls: type) -> list[type]:
    children: list[type] = type.__subclasses__(cls)
    return [c for child in children for c in (child, *_descendants(child))]


def _contents(holder: Holder, pick: _Picker) -> Iterator[tuple[Nook, Any, Any]]:
    """Each place, the function that fills it in a worker, and with what."""
    kind, nook = holder
    value = nook.value()
    if kind == _SUBCLASSES:
        yield (
            nook,
            _keep,
            [cls for cls in _descendants(value) if identity.is_named(cls) and pick(cls)],
        )
    elif kind == _REGISTER and is_dispatcher(value):
        yield nook, _register, _entries(dict(value.registry), pick)
    elif kind == _REGISTER:
        virtual = (reference() for reference in abc._get_dump(value)[0])  # type: ignore[attr-defined]
        yield nook, _register, [(cls,) for cls in virtual if pick(cls)]
    elif kind == _ATTRIBUTES:
        own = dict(vars(value))
        new = {name: part for name, part in own.items() if _is_assignable(part) and pick(part)}
        # With the originals that were kept beside them, such as `_orig_forward`.
        kept = tuple(f"orig_{name}" for name in new)
        yield nook, _assign, {name: own[name] for name in own if name.endswith(kept)} | new
    elif kind == _CONTAINER:
        yield nook, _insert, _entries(value, pick)
    else:
        name = str(nook.steps[-1])
        value = vars(nook.owner.value())[name]
        if _entries(value, pick) if isinstance(value, CONTAINERS) else pick(value):
            yield nook.owner, _assign, {name: value}


def _apart_if_need_be(entries: Any) -> list[Any]:
    """One that cannot cross gets a step of its own, to be reported without holding up the rest."""
    kind, items = type(entries), entries.items() if isinstance(entries, dict) else entries
    if len(entries) == 1 or can_cross(entries):
        return [entries]
    verdicts = [(item, can_cross(item)) for item in items]
    bad = [kind([item]) for item, crosses in verdicts if not crosses]
    return [kind(item for item, crosses in verdicts if crosses), *bad]


def held(after: int = -1, *, late: bool = False) -> Iterator[tuple[str, Any]]:
    """What cells after that one have registered, each with a step that repeats it in a worker.

    What `%%spawn_safe` cells defined is `late`: it has to wait until the worker has run them.
    """
    if not (holders := dict.fromkeys(_holders(after))):
        return
    pick, seen = _Picker(late), set()
    for holder in holders:
        found = []
        with contextlib.suppress(Exception):
            found = list(_contents(holder, pick))
        for nook, fill, entries in found:
            if not entries:
                continue
            place = id(nook.value()), fill, tuple(entries) if fill is _assign else ()
            if place not in seen:
                seen.add(place)
                for part in _apart_if_need_be(entries):
                    yield (
                        str(nook),
                        Filling(holder, nook, fill, late, set(record.handed_over), part),
                    )


# In the worker.


class Filling(NamedTuple):
    holder: Holder
    nook: Nook
    fill: Any
    late: bool
    handed_over: set[str]
    entries: Any

    @property
    def args(self) -> list[Any]:
        """What a report shows if it cannot cross."""
        return [dict(self.entries) if self.fill is _insert else self.entries]

    def __call__(self) -> None:
        record.handed_over |= self.handed_over
        _received.setdefault(self.holder, {})[self.late] = self.entries
        imports.import_quietly(self.nook.module)
        if self.nook.module not in sys.modules:
            return  # A module that fails here matters only if it is used.
        try:
            self.fill(self.nook.value(), self.entries, self.late)
        except Exception as error:
            text = f"A worker could not add to {self.nook} what cells did: {one_line(error)}."
            journal.finding("cannot_cross", text, "register it in a %%spawn_safe --setup cell")


def _keep(_base: type, _subclasses: list[type], _late: bool) -> None:
    """To exist is enough."""


def _register(owner: Any, entries: list[tuple[Any, ...]], _late: bool) -> None:
    for arguments in entries:
        owner.register(*arguments)


def _assign(owner: Any, attributes: dict[str, Any], _late: bool) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _insert(container: Any, entries: list[tuple[Any, Any]], late: bool) -> None:
    if isinstance(container, dict):
        # Past a subclass that refuses a second registration, but not past `OrderedDict`'s order.
        put = classes.native(type(container), "__setitem__")
        for key, value in entries:
            put(container, key, value)
        return
    # A living worker already has earlier ones, perhaps as copies that we could not recognise.
    pick = _Picker(late)
    merged = [entry for entry in container if not pick(entry)]
    for index, entry in entries:
        merged.insert(index, entry)
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(merged)
