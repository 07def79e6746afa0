"""Pickle SQLite connections and cursors. The receiver connects again, with the same settings.

Looking at a connection or a cursor takes no lock for writing, and consumes no row.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from pickle import PicklingError
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from mpnb.base import journal
from mpnb.base.errors import TransferError, message
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction
from mpnb.serialize.locating import require_same_machine

if TYPE_CHECKING:
    import sqlite3


Query = Callable[[str], list[Any]]

# What belongs to a connection, and is not kept in the file.
_PRAGMAS_OF_A_DATABASE = (
    "cache_size", "journal_mode", "journal_size_limit", "max_page_count", "mmap_size",
    "secure_delete", "synchronous",
)  # fmt: skip
_PRAGMAS = (
    "analysis_limit", "automatic_index", "busy_timeout", "cell_size_check", "count_changes",
    "checkpoint_fullfsync", "foreign_keys", "full_column_names", "fullfsync",
    "ignore_check_constraints", "legacy_alter_table", "read_uncommitted", "recursive_triggers",
    "reverse_unordered_selects", "short_column_names", "temp_store", "threads", "trusted_schema",
    "wal_autocheckpoint", "writable_schema", "query_only",
)  # fmt: skip
_ATTRIBUTES = "row_factory", "text_factory", "isolation_level", "autocommit"
_SQLALCHEMYS = "floor", "regexp"  # It adds these functions to every connection.
_LIMITS = range(12)
_INNOCUOUS = 0x200000  # A flag of functions that Python cannot set.
_DETERMINISTIC = 0x800
_NEW_CURSOR = {"description": None, "lastrowid": None, "rowcount": -1}
_ROWS_LEFT = "rows left"


class Extension(NamedTuple):
    """A function or a collation that a connection has."""

    name: str
    kind: str  # "s" for a scalar function.
    arguments: int = 0
    is_deterministic: bool = False


class Options(NamedTuple):
    """What it takes to open a connection like the sender's."""

    addresses: dict[str, str]
    detect_types: int
    pragmas: dict[str, object]
    limits: list[int]
    switches: dict[int, bool]
    functions: list[Extension]


@contextlib.contextmanager
def _querying(connection: sqlite3.Connection) -> Iterator[Query]:
    """Give a function that runs a statement without the user's row and text factories."""
    cursor = sys.modules["sqlite3"].Cursor(connection)
    factory, connection.text_factory = connection.text_factory, str
    try:
        yield lambda statement: cursor.execute(statement).fetchall()
    finally:
        connection.text_factory = factory


def _detected_types(query: Query) -> int:
    """Work out `detect_types`, which cannot be read back, from the converters that get called."""
    sqlite3 = sys.modules["sqlite3"]
    converters = dict(sqlite3.converters)
    sqlite3.converters.update(TEXT=lambda _: True, PROBE=lambda _: True)
    try:
        by_name = query('select 0 as "x [probe]"') == [(True,)]
        by_type = query("select name from sqlite_master limit 1") == [(True,)]
    finally:
        sqlite3.converters.clear()
        sqlite3.converters.update(converters)
    flags = 0
    if by_name:
        flags |= sqlite3.PARSE_COLNAMES
    if by_type:
        flags |= sqlite3.PARSE_DECLTYPES
    return flags


def _is_stock_like(query: Query, count: int) -> bool:
    """Whether `like` with `count` arguments is SQLite's own function.

    `pragma case_sensitive_like` adds that function again, so it is listed as if it were the user's.
    No Python function gives its error for a very long pattern.
    """
    try:
        query("select like(hex(zeroblob(50000))" + ", 'a'" * (count - 1) + ")")
    except sys.modules["sqlite3"].Error as error:
        return "too complex" in str(error)
    return False


def _extensions(query: Query) -> set[Extension]:
    """List the collations, and the functions that may have been added from Python."""
    functions = {
        Extension(name, kind, count, bool(flags & _DETERMINISTIC))
        for name, is_built_in, kind, _, count, flags in query("pragma function_list")
        if not (is_built_in or flags & _INNOCUOUS)
        if not (name == "like" and count in (2, 3) and _is_stock_like(query, count))
    }
    return functions | {Extension(name, "collation") for _, name in query("pragma collation_list")}


@functools.cache
def _stock_extensions() -> set[Extension]:
    """Return what `_extensions` finds in a connection to which nothing was added."""
    with contextlib.closing(sys.modules["sqlite3"].connect(":memory:")) as connection:
        return _extensions(lambda statement: connection.execute(statement).fetchall())


def _has_callback(connection: sqlite3.Connection) -> bool:
    """Whether a connection has an authorizer, a progress handler or a trace callback."""
    known = [type(connection), connection.row_factory, connection.text_factory]
    known += getattr(connection, "__dict__", {}).values()
    return any(
        callable(part)
        and all(part is not other for other in known)
        and getattr(part, "__wrapped__", None) is not connection  # Its cache of statements.
        for part in gc.get_referents(connection)
    )


def _addresses(query: Query) -> dict[str, str]:
    """Return the URI of each attached database, by name. Refuse what is not in a file."""
    # The plan of a transaction, which is not run, shows the databases that it could write to.
    plan = query("explain begin immediate")
    read_only = {row[2] for row in plan if row[1] == "Transaction" and not row[3]}
    addresses = {}
    for number, name, file in query("pragma database_list"):
        if name == "temp":
            if query("select 1 from temp.sqlite_master limit 1"):
                raise PicklingError("it has temporary tables, views or triggers")
        elif not file:
            raise PicklingError("its database is in memory")
        else:  # Neither mode creates an empty database if the file has gone.
            addresses[name] = f"{Path(file).as_uri()}?mode={'ro' if number in read_only else 'rw'}"
    return addresses


def _pragmas(query: Query, databases: list[str]) -> dict[str, object]:
    """Read the pragmas that belong to the connection."""
    schemas = ['"{}"'.format(name.replace('"', '""')) for name in databases]
    if any(query(f"pragma {schema}.locking_mode") == [("exclusive",)] for schema in schemas):
        raise PicklingError("it keeps its database locked (pragma locking_mode)")
    names = [f"{schema}.{name}" for schema in schemas for name in _PRAGMAS_OF_A_DATABASE]
    values = {name: row[0] for name in [*names, *_PRAGMAS] for row in query(f"pragma {name}")}
    if query("select 'a' like 'A'") == [(0,)]:  # This one can only be set.
        values["case_sensitive_like"] = 1
    return values


def reduce_connection(pickler: BasePickler, connection: Any) -> Reduction:
    sqlite3 = sys.modules["sqlite3"]
    require_same_machine()
    if _has_callback(connection):
        raise PicklingError("it has an authorizer, a progress handler or a trace callback")
    with _querying(connection) as query:
        addresses = _addresses(query)
        if connection.in_transaction:
            raise PicklingError("it has changes that are not committed")
        added = sorted(_extensions(query) - _stock_extensions())
        if others := [extension.name for extension in added if extension.kind != "s"]:
            raise PicklingError(f"the aggregate or collation {others[0]!r} was added to it")
        users = [extension.name for extension in added if extension.name not in _SQLALCHEMYS]
        if users and pickler.is_update:  # The module can make a whole one for itself.
            raise PicklingError(f"the function {users[0]!r} was added to it")
        switches = [v for name, v in vars(sqlite3).items() if name.startswith("SQLITE_DBCONFIG_")]
        options = Options(
            addresses,
            _detected_types(query),
            _pragmas(query, list(addresses)),
            [connection.getlimit(category) for category in _LIMITS],
            {switch: connection.getconfig(switch) for switch in switches},
            added,
        )
    state = {name: getattr(connection, name) for name in _ATTRIBUTES if hasattr(connection, name)}
    return _connect, (type(connection), options), (getattr(connection, "__dict__", None), state)


def _connect(cls: type, options: Options) -> object:
    sqlite3 = importlib.import_module("sqlite3")
    connection = sqlite3.Connection.__new__(cls)
    named = {"detect_types": options.detect_types, "uri": True, "check_same_thread": False}
    sqlite3.Connection.__init__(connection, options.addresses.pop("main"), **named)
    for name, address in options.addresses.items():
        sqlite3.Cursor(connection).execute("attach database ? as ?", (address, name))
    with _querying(connection) as query:
        for name, value in options.pragmas.items():
            if query(f"pragma {name}") != [(value,)]:
                query(f"pragma {name} = {value}")
    for category, limit in zip(_LIMITS, options.limits, strict=True):
        connection.setlimit(category, limit)
    for switch, is_on in options.switches.items():
        if connection.getconfig(switch) != is_on:
            connection.setconfig(switch, is_on)
    for name, _, count, is_deterministic in options.functions:
        refuse = functools.partial(_refuse_call, name)
        connection.create_function(name, count, refuse, deterministic=is_deterministic)
    return connection


def _refuse_call(name: str, *_: object) -> NoReturn:
    """Stand in for a function that was added to the sender's connection, and fail if called.

    SQLite cannot give a function back. The connection is sent all the same, because SQLAlchemy adds
    two functions that few queries use.
    """
    text = f"Workers do not get the function {name!r} that was added to an SQLite connection."
    journal.finding("state_not_sent", text, "open the connection in the worker")
    raise TransferError(text)  # SQLite drops the text, and fails the query.


def reduce_cursor(_pickler: BasePickler, cursor: sqlite3.Cursor) -> Reduction:
    sqlite3 = sys.modules["sqlite3"]
    # A cursor steps one row ahead, and lets go of its statement when there is none.
    is_active = any(type(part).__name__ == "Statement" for part in gc.get_referents(cursor))
    is_closed = False
    try:
        if not is_active:
            sqlite3.Cursor.fetchone(cursor)
    except sqlite3.ProgrammingError:
        is_closed = True
    last = {n: getattr(cursor, n) for n, new in _NEW_CURSOR.items() if getattr(cursor, n) != new}
    if (is_active and cursor.description) or getattr(cursor, "_mpnb_last", {}).get(_ROWS_LEFT):
        last[_ROWS_LEFT] = True
    own = {k: v for k, v in getattr(cursor, "__dict__", {}).items() if k != "_mpnb_last"}
    state = own or None, {"row_factory": cursor.row_factory, "arraysize": cursor.arraysize}
    cls = vars(type(cursor)).get("_mpnb_stands_for", type(cursor))
    return _make_cursor, (cls, cursor.connection, last, is_closed), state


def _make_cursor(
    cls: type, connection: sqlite3.Connection, last: dict[str, object], is_closed: bool
) -> object:
    stock = sys.modules["sqlite3"].Cursor
    cursor = stock.__new__(_cursor_with_last_result(cls) if last else cls)
    stock.__init__(cursor, connection)
    if last:
        cursor._mpnb_last = last
    if is_closed:
        stock.close(cursor)
    return cursor


@functools.cache
def _cursor_with_last_result(cls: type) -> object:
    """Make a subclass of a cursor that reports what the sender's last statement left.

    `description`, `lastrowid` and `rowcount` cannot be assigned, so the subclass gives them until
    the next statement. Rows that were left cannot be sent. To ask for them is an error, but the
    cursor can be used again.
    """

    def attribute(name: str) -> property:
        return property(lambda self: self._mpnb_last.get(name, getattr(super(made, self), name)))

    def forgetting(method: str, *names: str) -> object:
        def run(self: Any, *args: object, **kwargs: object) -> object:
            for name in _ROWS_LEFT, *names:
                self._mpnb_last.pop(name, None)
            return getattr(cls, method)(self, *args, **kwargs)

        return run

    def fetching(method: str) -> Any:
        def run(self: Any, *args: object, **kwargs: object) -> object:
            if _ROWS_LEFT in self._mpnb_last:
                headline = "The rows left in an SQLite cursor cannot be sent to another process."
                fix = "fetch them in the notebook, or execute the query in the worker"
                raise TransferError(message(headline, to_fix_it=fix))
            return getattr(cls, method)(self, *args, **kwargs)

        return run

    members: dict[str, object] = {name: attribute(name) for name in _NEW_CURSOR}
    members |= {name: fetching(name) for name in ("fetchone", "fetchmany", "fetchall", "__next__")}
    members["execute"] = forgetting("execute", *_NEW_CURSOR)
    members["executemany"] = forgetting("executemany", "description", "rowcount")
    members.update(__module__=cls.__module__, _mpnb_stands_for=cls)
    made: object = type(cls.__name__, (cls,), members)
    return made
