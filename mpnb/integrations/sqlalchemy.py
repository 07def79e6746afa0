"""Copies SQLAlchemy's models, tables and engines to workers, where they are globals.

A model, its table, its mapper, its registry and its event listeners all refer to each other.
SQLAlchemy's own pickling of those parts assumes that the receiver has imported the model, and drops
the listeners. So they are copied attribute by attribute, and whatever depends on an `id`, or on a
table in one of SQLAlchemy's modules, is made again.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from pickle import PicklingError
from types import FunctionType, ModuleType
from typing import Any

from mpnb.serialize import instances
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.reducers import Reducer
from mpnb.state.modules.exclusions import home_of
from mpnb.state.settings import Entries, Table

_Hook = tuple[Any, str, type]  # A class of events, an event's name, and the class listened to.

# The classes that are copied attribute by attribute, with nothing to make again.
_COPIED = (
    "ext.associationproxy._lazy_collection",
    "orm.attributes.QueryableAttribute",
    "orm.mapped_collection._PlainColumnGetter",
    "orm.path_registry.PathRegistry",
    "orm.strategy_options._AbstractLoad",
    "orm.strategy_options._LoadElement",
    "orm.util.AliasedClass",
    "orm.util.AliasedInsp",
    "orm.util.LoaderCriteriaOption",
    "sql.base.ColumnCollection",
    "sql.elements.ClauseElement",
    "sql.schema.MetaData",
    "sql.type_api.Comparator",
    "util._collections.Properties",
)
_LISTENER_ATTRIBUTES = "listeners", "propagate", "_exec_once", "_exec_w_sync_once", "_is_asyncio"


def _for_globals(reduce: Callable[[Any], Reduction]) -> Reducer:
    """Limit a reducer to globals. A task's argument is left to SQLAlchemy, as it is under fork."""

    @functools.wraps(reduce)
    def reducer(pickler: BasePickler, value: object) -> Reduction:
        return reduce(value) if pickler.is_state else NOT_IMPLEMENTED

    return reducer


@_for_globals
def _reduce_annotated(annotated: Any) -> Reduction:
    """Pickle an annotated element so that it has its hash before its attributes.

    The hash is the address of the plain element, and a set may need it before this one is whole.
    """
    attributes = {name: value for name, value in vars(annotated).items() if name != "_hash"}
    arguments = type(annotated), annotated._deannotate()
    return _make_annotated, arguments, attributes, None, None, _fill


def _make_annotated(cls: type, element: object) -> object:
    annotated: Any = object.__new__(cls)
    annotated._hash = hash(element)
    return annotated


def _fill(value: object, attributes: dict[str, object]) -> None:
    vars(value).update(attributes)


@_for_globals
def _reduce_dispatch(dispatch: Any) -> Reduction:
    """Pickle an object's own listeners. For those of its class, the worker's are used."""
    if dispatch._instance_cls is None:
        return NOT_IMPLEMENTED
    own = {
        name: {part: getattr(found, part) for part in _LISTENER_ATTRIBUTES}
        for name in dispatch._event_names
        if hasattr(found := getattr(dispatch, name), "_exec_once")
    }
    others = {k: v for k, v in vars(dispatch).items() if k not in dispatch._event_names}
    return *dispatch.__reduce__(), (own, others), None, None, _fill_dispatch


def _fill_dispatch(dispatch: object, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    own, others = state
    vars(dispatch).update(others)
    for name, parts in own.items():
        listeners = getattr(dispatch, name).for_modify(dispatch)
        for part, value in parts.items():
            setattr(listeners, part, value)


@_for_globals
def _reduce_registry(registry: object) -> Reduction:
    return _make_registry, (type(registry),), vars(registry), None, None, _fill


def _make_registry(cls: type) -> object:
    """Make an empty registry, and add it to the table in which `configure_mappers` looks."""
    registry: object = object.__new__(cls)
    importlib.import_module("sqlalchemy.orm.mapper")._mapper_registries[registry] = True
    return registry


@_for_globals
def _reduce_session(session: Any) -> Reduction:
    """Pickle a session that holds no rows.

    Rows would arrive detached, and a change to one would never be saved.
    """
    if session.new or len(session.identity_map):
        raise PicklingError("it holds rows; open a session in the task")
    return object.__new__, (type(session),), vars(session), None, None, _fill_session


def _fill_session(session: Any, attributes: dict[str, object]) -> None:
    module = importlib.import_module("sqlalchemy.orm.session")
    vars(session).update(attributes, hash_key=module._new_sessionid())
    module._sessions[session.hash_key] = session


@_for_globals
def _reduce_cache(cache: Any) -> Reduction:
    """Pickle a cache as an empty one, so that the worker compiles its statements again."""
    return type(cache), (cache.capacity, cache.threshold, cache.size_alert)


@_for_globals
def _reduce_identity_set(members: Any) -> Reduction:
    return type(members), (), list(members), None, None, type(members).update


def _reduce_symbol(_pickler: BasePickler, symbol: Any) -> Reduction:
    """Pickle a symbol by name if its value is that name's hash, which differs in a worker."""
    return (type(symbol), (symbol.name,)) if symbol == hash(symbol.name) else NOT_IMPLEMENTED


def _innermost(listener: object) -> object:
    """Unwrap a listener from the closures that adapt its arguments, each of which calls it `fn`."""
    while type(listener) is FunctionType and home_of(listener) == "sqlalchemy":
        cells = dict(zip(listener.__code__.co_freevars, listener.__closure__ or (), strict=True))
        if "fn" not in cells:
            break
        listener = cells["fn"].cell_contents
    return listener


def _is_made_by_a_cell(listener: object) -> bool:
    """Whether a listener must be sent. A module's listeners come with its import.

    The listener that `as_mutable` makes is sent too, though its code is SQLAlchemy's own.
    """
    function = _innermost(listener)
    function = getattr(function, "func", function)
    is_mutables = getattr(function, "__name__", "") == "listen_for_type"
    return is_mutables or home_of(function) == "__main__"


def _class_listeners(module: ModuleType) -> dict[_Hook, tuple[tuple[int, object], ...]]:
    """Return the listeners that cells have put on classes, such as `Engine`, with their positions.

    They are kept in weak tables, which are left out when a module's changes are sent.
    """
    found = {}
    for name, kinds in list(module._registrars.items()):
        for events in kinds:
            for cls, listeners in list(getattr(events.dispatch, name)._clslevel.items()):
                own = [pair for pair in enumerate(listeners) if _is_made_by_a_cell(pair[1])]
                if own:
                    found[events, name, cls] = tuple(own)
    return found


def _put_listeners(_module: ModuleType, hook: _Hook, own: Iterable[tuple[int, object]]) -> None:
    """Replace the cells' listeners for one event of one class.

    The queue is changed in place, since each object's dispatcher holds its class's queue.
    """
    events, name, cls = hook
    event = getattr(events.dispatch, name)
    if cls not in event._clslevel:
        event.update_subclass(cls)
    listeners = event._clslevel[cls]
    for listener in list(filter(_is_made_by_a_cell, listeners)):
        listeners.remove(listener)
    for position, listener in own:
        listeners.insert(position, listener)


SETTINGS: Table = {
    "listeners on classes": Entries(
        "sqlalchemy.event.base",
        _class_listeners,
        _put_listeners,
        lambda module, hook: _put_listeners(module, hook, ()),
        should_restore=lambda _hook: False,
    ),
}

REDUCERS: dict[str, Reducer] = {
    **{f"sqlalchemy.{name}": instances.reduce_global_as_it_is for name in _COPIED},
    "sqlalchemy.event.base._Dispatch": _reduce_dispatch,
    "sqlalchemy.orm.decl_api.registry": _reduce_registry,
    "sqlalchemy.orm.session.Session": _reduce_session,
    "sqlalchemy.sql.annotation.Annotated": _reduce_annotated,
    "sqlalchemy.util.langhelpers.symbol": _reduce_symbol,
    "sqlalchemy.util._collections.LRUCache": _reduce_cache,
    "sqlalchemy.util._collections_cy.IdentitySet": _reduce_identity_set,
    "sqlalchemy.cyextension.collections.IdentitySet": _reduce_identity_set,  # Before 2.1.
}
