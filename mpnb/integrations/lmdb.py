"""Opens read-only LMDB environments, their named databases and transactions again in workers.

A database or a transaction tells neither its environment nor its name, so both are worked out. Its
environment is the open one that accepts it. Its name is that of the record, in the main database,
that has the same sizes. If several records do, the worker compares their first items.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import importlib
import itertools
import os
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from pickle import PicklingError, UnpicklingError
from typing import TYPE_CHECKING, Any

from mpnb.base.host import host
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Call, Reduction
from mpnb.serialize.locating import WRITABLE, path_named

if TYPE_CHECKING:
    from lmdb import Environment, Transaction

_RECORD = struct.Struct("IHHNNNNN")  # How the main database describes a named one.
_MOST_NAMES = 10_000
_SAMPLE_BYTES = 1 << 20

_known: weakref.WeakSet[object] = weakref.WeakSet()  # The environments that have been met so far.
# The environments of unpickled databases and transactions, which nothing here closes. A database
# does not keep its environment open.
_kept: set[object] = set()


def _environments() -> Iterator[object]:
    """Yield this process's environments: the known ones, and then all that a search finds.

    LMDB has no list of them. The garbage collector sees only what holds one, so the search looks
    into every tracked object, and on through untracked dicts and tuples.
    """
    yield from list(_known)
    kind = sys.modules["lmdb"].Environment
    if host.in_worker:
        gc.unfreeze()  # Or what its imports opened would be hidden.
    parts = gc.get_referents(*gc.get_objects())
    while parts:
        parts = [part for part in parts if type(part) in (kind, dict, tuple)]
        found = {part for part in parts if type(part) is kind}
        _known.update(found)
        yield from found
        parts = gc.get_referents(*itertools.filterfalse(gc.is_tracked, parts))


def _environment_where(holds: Callable[[Any], object]) -> Any:
    """Return the first environment that passes a test, or None. An error counts as failing."""
    for environment in _environments():
        with contextlib.suppress(sys.modules["lmdb"].Error, PicklingError):
            if holds(environment):
                return environment
    return None


def _data_file(environment: Environment) -> str:
    path = environment.path()
    return path_named(os.path.join(path, "data.mdb") if environment.flags()["subdir"] else path)


def _records(environment: Environment, most: int | None = None) -> dict[bytes, tuple[int, ...]]:
    """Return the sizes of what may be named databases, by name, from the main database.

    The databases are not opened, since each would use up one of the environment's slots.
    """
    with environment.begin(buffers=True) as transaction:
        items = itertools.islice(transaction.cursor(), most)
        return {bytes(k): _RECORD.unpack(v)[2:7] for k, v in items if len(v) == _RECORD.size}


def _sample(transaction: Transaction, database: object) -> tuple[bytes, bool]:
    """Return a digest of a database's first items, and whether those are all of its items."""
    digest, size = hashlib.blake2b(), 0
    for key, value in transaction.cursor(database):
        digest.update(b"%d %d %b%b" % (len(key), len(value), key, value))
        size += len(key) + len(value)
        if size > _SAMPLE_BYTES:
            return digest.digest(), False
    return digest.digest(), True


def _reduce_environment(environment: Environment) -> Reduction:
    flags, details = environment.flags(), environment.info()
    if not flags["readonly"]:
        raise PicklingError(WRITABLE)
    _known.add(environment)
    sizes = {name: details[name] for name in ("map_size", "max_readers")}
    # `max_dbs` cannot be read back, so leave room for all that there are.
    sizes["max_dbs"] = 16 + len(_records(environment, _MOST_NAMES))
    return _open, (_data_file(environment), flags, sizes)


def _open(file: str, flags: dict[str, bool], sizes: dict[str, int]) -> object:
    lmdb = importlib.import_module("lmdb")

    def is_the_same(other: Any) -> bool:
        return other.flags() == flags and _data_file(other) == file

    path = os.path.dirname(file) if flags["subdir"] else file
    try:
        environment = lmdb.open(path, create=False, **flags, **sizes)
    except lmdb.Error as error:
        # A process may open it only once. It came with an earlier task, or through a fork.
        if "already open" not in str(error):
            raise
        environment = _environment_where(is_the_same)
        if not environment:
            raise
    _known.add(environment)
    return environment


def _database_in(environment: Environment, transaction: Transaction, database: Any) -> Call | None:
    """Return the call that opens a named database again, or None for the main database.

    A `database` of None stands for the transaction's own.
    """
    sizes, sample = transaction.stat(database), _sample(transaction, database)
    if sizes == environment.stat() and sample == _sample(transaction, environment.open_db()):
        return None
    wanted = tuple(
        sizes[name] for name in ("depth", "branch_pages", "leaf_pages", "overflow_pages", "entries")
    )
    names = [name for name, record in _records(environment).items() if record == wanted]
    if not names:
        raise PicklingError("its name cannot be found; open it in the worker")
    return Call(_open_database, environment, names, sample, database and database.flags())


def _open_database(environment: Environment, names: list[bytes], sample: Any, flags: Any) -> object:
    """Open the one database among `names` that matches the sample and the flags."""
    _kept.add(environment)
    found = list(_open_all(environment, names))
    if len(names) > 1:
        with environment.begin() as transaction:
            found = [d for d in found if _sample(transaction, d) == sample]
        found = [d for d in found if flags in (None, d.flags())]
    if len(found) == 1 or (found and sample[1]):  # Of those that are equal, any will do.
        return found[0]
    raise UnpicklingError(f"cannot tell which of the LMDB databases {names} this one is")


def _open_all(environment: Environment, names: Any) -> Iterator[Any]:
    for name in names:
        with contextlib.suppress(sys.modules["lmdb"].Error):  # A value of just that length.
            yield environment.open_db(name, create=False)


def _owner(holds: Callable[[Any], object]) -> Any:
    """Return the environment that passes a test, and refuse one that is missing or writable."""
    if not (environment := _environment_where(holds)):
        raise PicklingError("it has ended, or its environment is closed or in no variable")
    if not environment.flags()["readonly"]:
        raise PicklingError(WRITABLE)
    return environment


def _reduce_database(database: object) -> Reduction:
    environment = _owner(lambda candidate: candidate.begin().stat(database))
    with environment.begin() as transaction:
        call = _database_in(environment, transaction, database)
    return call.reduction if call else (_main_database, (environment,))


def _main_database(environment: Environment) -> object:
    _kept.add(environment)
    return environment.open_db()


def _reduce_transaction(transaction: Transaction) -> Reduction:
    environment = _owner(lambda candidate: transaction.stat(candidate.open_db()))
    if transaction.id() != environment.info()["last_txnid"]:
        raise PicklingError("the database has been written to since this transaction began")
    buffers = type(transaction.cursor().key()) is not bytes
    database = _database_in(environment, transaction, None)
    return _begin, (environment, database, buffers, transaction.id())


def _begin(environment: Environment, database: object, buffers: bool, number: int) -> object:
    _kept.add(environment)
    # A transaction can use only the databases that were opened before it.
    list(_open_all(environment, _records(environment, _MOST_NAMES)))
    transaction = environment.begin(db=database, buffers=buffers)
    if transaction.id() != number:
        raise UnpicklingError(f"{environment.path()} has changed since the transaction began")
    return transaction


def _reduce_cursor(_cursor: object) -> Reduction:
    raise PicklingError("a cursor does not tell its transaction; make it in the worker")


_BY_NAME = {
    "Environment": _reduce_environment,
    "_Database": _reduce_database,
    "Transaction": _reduce_transaction,
    "Cursor": _reduce_cursor,
}


def _reduce(_pickler: BasePickler, value: object) -> Reduction:
    """Pass an object to the reducer for its class's name, if that class really is LMDB's."""
    kind = type(value)
    modules = (sys.modules.get(name) for name in ("lmdb.cpython", "lmdb.cffi"))
    if all(getattr(module, kind.__name__, None) is not kind for module in modules):
        return NOT_IMPLEMENTED
    return _BY_NAME[kind.__name__](value)


# LMDB's C types name no module, so they appear to be in `builtins`.
REDUCERS = {
    f"{module}.{name}": _reduce for module in ("builtins", "lmdb.cffi") for name in _BY_NAME
}
