"""Reads and writes a checkpoint's SQLite file. docs/checkpoints.md describes its format.

Results are added from the threads that receive them, which must not wait for a disk. So they queue
up, and a thread commits them a few times a second. The file uses SQLite's rollback journal, which
unlike the write-ahead log works on a network drive and leaves a single file.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mpnb.base import threads

VERSION = 1
LARGEST_PICKLE = 900_000_000  # SQLite's rows end at a billion bytes.
_APPLICATION_ID = int.from_bytes(b"mpnb")
_HEADER = struct.Struct(">16s44xi4xi")  # SQLite's magic text, the user's version, and that id.
_TABLES = (
    "CREATE TABLE functions (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE)",
    """CREATE TABLE dependencies (
        function INTEGER NOT NULL REFERENCES functions ON DELETE CASCADE,
        name TEXT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (function, name))""",
    """CREATE TABLE results (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        function INTEGER NOT NULL REFERENCES functions ON DELETE CASCADE,
        bound TEXT NOT NULL, inputs BLOB NOT NULL, results BLOB NOT NULL)""",
    "CREATE INDEX results_by_function ON results (function, bound)",
)
_INTERVAL = 0.2  # Seconds between commits.
_PATIENCE = 120  # Seconds to wait for another kernel's commit.
_MOST_WAITING = 64 << 20  # Bytes. Beyond this, whoever adds a result commits it.

# Held for each use of SQLite, and across a fork, whose child would inherit SQLite's own locks.
_lock = threading.RLock()
_unwritten: set[CheckpointFile] = set()  # The files whose writers are running.


def _after_fork() -> None:
    _unwritten.clear()
    _lock.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork
    )


class Row(NamedTuple):
    """Some items of one function. `inputs` and `results` are pickles of lists of one length."""

    function: int
    bound: str
    inputs: bytes
    results: bytes


class CheckpointFile:
    """One checkpoint file, which is made if it does not exist.

    If a commit in the background fails, `on_failure` is called and nothing more is saved.
    `on_dropped` is called if results belong to a function that has since been restarted.
    """

    def __init__(
        self, path: str, on_failure: Callable[[Exception], object], on_dropped: Callable[[], object]
    ) -> None:
        self.path, self._on_failure, self._on_dropped = path, on_failure, on_dropped
        self.error: Exception | None = None
        self._connection: sqlite3.Connection | None = None
        self._is_closed = self._has_writer = False
        self._waiting: list[Row] = []
        self._waiting_bytes = 0
        self._adding = threading.Lock()
        for other in list(_unwritten):  # The jobs of an earlier block may have outlived it.
            other.flush()
        self._check_header()
        with self._transaction() as database:
            if not database.execute("PRAGMA application_id").fetchone()[0]:
                for statement in _TABLES:
                    database.execute(statement)
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {VERSION}")

    def _check_header(self) -> None:
        """Refuse a file that is not ours before SQLite opens it, as that alone can change one."""
        with _lock, open(self.path, "ab+") as file:
            file.seek(0)
            header = file.read(_HEADER.size)
        if not header:
            return
        magic, version, application = _HEADER.unpack(header.ljust(_HEADER.size))
        if magic != b"SQLite format 3\0" or application != _APPLICATION_ID:
            raise ValueError(
                f"{self.path} is not a checkpoint, and has been left as it is. Choose another name."
            )
        if version > VERSION:
            raise ValueError(
                f"{self.path} is a checkpoint of format {version}, from a later version of mpnb, "
                f"and has been left as it is. This one reads format {VERSION}: upgrade mpnb."
            )

    @contextlib.contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """Use the connection. SQLite's errors become ones that name the file."""
        with _lock:
            try:
                if self._connection is None:
                    self._connection = sqlite3.connect(
                        self.path, _PATIENCE, isolation_level=None, check_same_thread=False
                    )
                    self._connection.execute("PRAGMA foreign_keys = ON")
                yield self._connection
            except sqlite3.OperationalError as error:
                is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
                text = f"The checkpoint could not be used ({error})"
                raise OSError(errno.ENOSPC if is_full else errno.EIO, text, self.path) from None
            except sqlite3.DatabaseError as error:
                text = f"The checkpoint {self.path} is damaged ({error}). Choose another name."
                raise ValueError(text) from None
            finally:
                if self._is_closed:
                    self.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._database() as database, database:
            database.execute("BEGIN IMMEDIATE")
            yield database

    def close(self) -> None:
        """Let go of the file. A job that is still running opens it for each commit."""
        with _lock:
            connection, self._connection, self._is_closed = self._connection, None, True
            if connection:
                connection.close()

    def record(
        self,
        function: str,
        digests: dict[str, str],
        expected: set[str],
        should_keep: Callable[[list[str]], bool],
    ) -> int:
        """Record a function's dependencies, and return its id.

        If it has results and some dependencies differ, or `expected` ones are new, `should_keep` is
        given their names, and may raise. A function that starts again gets a new id, so that a
        kernel which is still running its old code can add nothing to it.
        """
        with self._transaction() as database:
            query = "SELECT id FROM functions WHERE name = ?"
            [number] = database.execute(query, [function]).fetchone() or [None]
            query = "SELECT name, digest FROM dependencies WHERE function = ?"
            recorded = dict(database.execute(query, [number]))
            differing = {
                name for name in digests.keys() & recorded if recorded[name] != digests[name]
            }
            if changed := sorted(differing | (expected - recorded.keys())):
                query = "SELECT 1 FROM results WHERE function = ? LIMIT 1"
                if not (database.execute(query, [number]).fetchone() and should_keep(changed)):
                    database.execute("DELETE FROM functions WHERE id = ?", [number])
                    number, recorded = None, {}
            if number is None:
                added = database.execute("INSERT INTO functions (name) VALUES (?)", [function])
                number = added.lastrowid
            database.executemany(
                "INSERT OR REPLACE INTO dependencies VALUES (?, ?, ?)",
                [(number, *pair) for pair in digests.items() - recorded.items()],
            )
        return int(number)

    def inputs(self, function: int, bound: str, after: int) -> list[tuple[int, bytes]]:
        """Return the id and the `inputs` of each of a function's rows that come after that id."""
        self.flush()
        query = "SELECT id, inputs FROM results WHERE function = ? AND bound = ? AND id > ?"
        with self._database() as database:
            return database.execute(f"{query} ORDER BY id", [function, bound, after]).fetchall()

    def row(self, number: int) -> tuple[bytes, bytes] | None:
        """Return a row's `inputs` and `results`, or None if it has been dropped."""
        with self._database() as database:
            query = "SELECT inputs, results FROM results WHERE id = ?"
            row: tuple[bytes, bytes] | None = database.execute(query, [number]).fetchone()
            return row

    def add(self, row: Row) -> None:
        """Have a row committed soon."""
        with self._adding:
            self._waiting.append(row)
            self._waiting_bytes += len(row.results)
            had_writer, self._has_writer = self._has_writer, True
        if not had_writer:
            _unwritten.add(self)
            writer = threads.Thread("mpnb checkpoint", self._write, self._without_writer)
            writer.daemon = False  # So that a script's exit waits for the last commit.
            writer.start()
        if self._waiting_bytes > _MOST_WAITING:
            self.flush()

    def _write(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            self.flush()
            with self._adding:
                if not self._waiting:
                    self._has_writer = False
                    _unwritten.discard(self)
                    return

    def _without_writer(self, _error: RuntimeError) -> None:
        self._has_writer = False
        _unwritten.discard(self)
        self.flush()

    def flush(self) -> None:
        """Commit the rows that wait. A failure is not raised, but kept in `error`."""
        with _lock:
            rows, had_failed = self._waiting[:], bool(self.error)
            if rows and not had_failed:
                try:
                    self._insert(rows)
                except (OSError, ValueError) as error:
                    self.error = error
            with self._adding:  # Only now, so that an interrupt loses none.
                del self._waiting[: len(rows)]
                self._waiting_bytes -= sum(len(row.results) for row in rows)
        if self.error and not had_failed:
            self._on_failure(self.error)

    def _insert(self, rows: list[Row]) -> None:
        with self._transaction() as database:
            known = {number for [number] in database.execute("SELECT id FROM functions")}
            wanted = [row for row in rows if row.function in known]
            database.executemany("INSERT INTO results VALUES (NULL, ?, ?, ?, ?)", wanted)
        if len(wanted) < len(rows):
            self._on_dropped()
