"""In a worker: each update is applied when its package is imported, whole or not at all."""

from __future__ import annotations

import collections
import contextlib
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from mpnb.base.errors import one_line
from mpnb.namespace import serials
from mpnb.state import imports
from mpnb.state.modules import baseline, changes, facets, import_hook, policy
from mpnb.state.modules.baseline import Address, resolve
from mpnb.state.modules.buffers import Buffer
from mpnb.state.modules.facets import Facet
from mpnb.state.modules.marks import pointers
from mpnb.state.receiver import receiver

Token = tuple[int, int]  # The sender's process id, and the object's id there.

_objects: dict[Token, Any] = {}
_matched: set[int] = set()
_waiting: dict[str, list[Notice]] = {}
_failed: dict[str, str] = {}  # With the reason.
_protected: set[tuple[int, str]] = set()
# A forked worker finds in these the objects that it inherited.
senders: weakref.WeakSet[Any] = weakref.WeakSet()


class Edit(NamedTuple):
    owner: Any
    facet: Facet
    dropped: list[Any]
    put: list[tuple[Any, Any]]
    keys: list[Any] | None = None  # All that it is to have, in order.
    only_if_it_has: tuple[object, ...] = ()


class Update(NamedTuple):
    imports: list[str]
    edits: list[Edit]
    objects: Any  # Unpacking it gives them their tokens.


class Notice(NamedTuple):
    package: str
    pickled: int
    what: str
    matters: bool  # Whether to warn if it cannot be applied.


# Finding the worker's own version of an object.


def _known(token: Token) -> Any:
    if token in _objects:
        return _objects[token]
    inherited = (sender.inherited(token) for sender in list(senders))
    return next((value for value in inherited if value is not None), None)


def find(token: Token, address: Address | None = None) -> Any:
    if address:
        importlib.import_module(address.module)  # Which applies its update.
    found = _known(token)
    return resolve(address) if found is None and address else found


def register(objects: list[tuple[Token, Any]]) -> None:
    _objects.update(objects)


def _match(
    token: Token, address: Address, suits: Callable[..., Any], make: Callable[..., Any]
) -> object:
    """An import need not make the same things twice, so what is not there is made."""
    if token not in _objects:
        try:
            found = resolve(address)
        except LookupError:
            found = None
        if found is None or id(found) in _matched or not suits(found):
            found = make()
        _matched.add(id(found))
        _objects[token] = found
    return _objects[token]


def match_object(token: Token, address: Address, cls: type, maxlen: int | None = None) -> Any:
    def suits(found: Any) -> bool:
        return (maxlen is None or getattr(found, "maxlen", None) == maxlen) and type(found) is cls

    def make() -> Any:
        made = facets.native_base(cls).__new__(cls)
        if maxlen is not None:
            collections.deque.__init__(made, (), maxlen)
        return made

    return _match(token, address, suits, make)


def match_cell(token: Token, address: Address) -> Any:
    return match_object(token, address, CellType)


def match_function(token: Token, address: Address, code: CodeType, home: str, cells: Any) -> object:
    namespace = vars(importlib.import_module(home))

    def suits(found: Any) -> bool:
        return (
            type(found) is FunctionType
            and found.__globals__ is namespace
            and found.__code__.co_qualname == code.co_qualname
            and pointers(found.__closure__ or ()) == pointers(cells or ())
        )

    return _match(token, address, suits, lambda: FunctionType(code, namespace, None, None, cells))


# Applying.


def _steps(edit: Edit) -> tuple[list[object], list[tuple[object, object]]]:
    """The keys to drop, and the slots to put."""
    owner, facet = edit.owner, edit.facet
    if edit.keys is None:
        return edit.dropped, edit.put
    now: Any = facet.read(owner)
    given = dict(edit.put)
    wanted = {k: given[k] if k in given else now[k] for k in edit.keys if k in given or k in now}
    if facet in (facets.VARIABLES, facets.CLASS_ATTRIBUTES):
        # A submodule that only this process has imported, or what a class's hooks left.
        wanted |= {
            key: value
            for key, value in now.items()
            if key not in wanted and sys.modules.get(f"{owner.__name__}.{key}") is value
        }
    found = changes.between(owner, facet, now, wanted)
    dropped = [change.key for change in found if change.moved or change.new is changes.ABSENT]
    return dropped, [(c.key, c.new) for c in found if c.new is not changes.ABSENT]


def _write(edit: Edit) -> None:
    owner, facet = edit.owner, edit.facet
    dropped, put = _steps(edit)
    for key in dropped:
        if not (facet.is_named and (id(owner), key) in _protected):
            facet.drop(owner, key)
            policy.received.add(policy.slot_of(owner, facet, key))
    for key, value in put:
        if not (facet.is_named and (id(owner), key) in _protected):
            facet.put(owner, key, value)
            policy.received.add(policy.slot_of(owner, facet, key))


def _undoing(edit: Edit) -> Edit:
    before = edit.facet.read(edit.owner)
    if isinstance(before, list):
        return Edit(edit.owner, edit.facet, [], [(None, before)])
    if isinstance(edit.facet, Buffer):
        return Edit(edit.owner, edit.facet, [], [(None, edit.facet.export(edit.owner, None))])
    return Edit(edit.owner, edit.facet, [], list(before.items()), list(before))


def _is_counterpart(edit: Edit) -> bool:
    if not edit.only_if_it_has:
        return True
    before = baseline.original(edit.owner, edit.facet) or ()
    return {*before, *edit.facet.read(edit.owner)}.issuperset(edit.only_if_it_has)


def _apply(update: Update) -> None:
    for name in update.imports:
        imports.import_quietly(name)
    with contextlib.ExitStack() as undo:
        # Attributes first: a key's hash may depend on them.
        edits = filter(_is_counterpart, update.edits)
        for edit in sorted(edits, key=lambda edit: not edit.facet.is_named):
            baseline.remember(edit.owner, edit.facet)
            undo.callback(_write, _undoing(edit))
            _write(edit)
        undo.pop_all()


def _deliver(notice: Notice) -> None:
    if notice.package not in _failed:
        try:
            _apply(receiver.load(notice.pickled))
            return
        except Exception as error:
            _failed[notice.package] = one_line(error)
    if notice.matters:
        reason = _failed[notice.package]
        why = f"it could not be repeated there ({reason}). They keep their own import."
        policy.Problem(notice.package, notice.what, None, why).report()


class _Busy:
    delivering = False


def deliver() -> None:
    """The updates of packages that have been imported."""
    if not any(name in sys.modules for name in list(_waiting)):
        return
    with receiver.unpacking():
        if _Busy.delivering:
            return
        _Busy.delivering = True
        try:
            while name := next(filter(_is_due, _waiting), None):
                notice = _waiting[name].pop(0)
                if not _waiting[name]:
                    del _waiting[name]
                _deliver(notice)
        finally:
            _Busy.delivering = False


def _is_due(name: str) -> bool:
    module = sys.modules.get(name)
    if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
        return False
    return not receiver.is_loading(_waiting[name][0].pickled)


def expect(notices: list[Notice]) -> None:
    for notice in notices:
        _waiting.setdefault(notice.package, []).append(notice)
    import_hook.after_import[:] = receiver.after_unpacking[:] = [deliver]
    deliver()


def deliver_all() -> None:
    """Before this worker starts workers of its own, which may import any of them."""
    for name in list(_waiting):
        imports.import_quietly(name)


@contextlib.contextmanager
def protecting() -> Iterator[None]:
    """The variables of the user's modules that are set inside are never overwritten."""

    def variables() -> dict[tuple[int, str], Any]:
        modules = filter(None, map(sys.modules.get, imports.own_modules()))
        return {(id(m), name): value for m in modules for name, value in list(vars(m).items())}

    before = variables()
    yield
    imported = {module for module, _ in before}
    _protected.update(
        slot
        for slot, value in variables().items()
        if slot[0] in imported and before.get(slot, serials.MISSING) is not value
    )
