"""Files and databases, which a worker opens again so that it has a position of its own."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import sys
from pathlib import Path
from pickle import PicklingError
from typing import TYPE_CHECKING, Any

from mpnb.system import Handle, as_descriptor

if TYPE_CHECKING:
    from mpnb.transfer.packer import Packer

WRITABLE = "it is open for writing"


def _path_of(file: Any) -> str:
    """Its name may be relative to a folder that we have left."""
    status = os.fstat(file.fileno())

    def candidates() -> Any:
        if isinstance(name := getattr(file, "name", None), str | bytes | os.PathLike):
            yield os.path.abspath(name)
        import psutil

        yield from (entry.path for entry in psutil.Process().open_files())

    for path in candidates():
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.stat(path)) and os.path.isfile(path):
                return os.fsdecode(path)
    raise PicklingError("it is not a file on disk, or the file has been removed")


def reduce_stream(_packer: Packer, stream: Any) -> Any:
    for name in ("stdout", "stderr"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    kind = type(stream)
    if kind.__name__ == "OutStream":
        return getattr, (sys, stream.name)
    if kind.__module__ not in ("_io", "gzip", "bz2", "lzma") or hasattr(stream, "getvalue"):
        return NotImplemented
    if stream.closed:
        return _closed_file, (getattr(stream, "name", ""),)
    if stream.writable():
        raise PicklingError(WRITABLE)
    position = stream.tell()
    if kind is io.TextIOWrapper:
        return _reopen_text, (stream.buffer, stream.encoding, stream.errors, position)
    if kind.__module__ == "_io":
        if not isinstance(getattr(stream, "raw", stream), io.FileIO):
            return NotImplemented
        return _reopen, (_path_of(stream), kind is not io.FileIO, position)
    inner = stream.fileobj if kind.__module__ == "gzip" else stream._fp
    return _reopen_compressed, (kind.__module__, _path_of(inner), position)


def _closed_file(name: Any) -> Any:
    with open(os.devnull, "rb", buffering=0) as file:
        file.name = name
    return file


def _at(file: Any, position: int) -> Any:
    file.seek(position)
    return file


def _reopen(path: str, buffered: bool, position: int) -> Any:
    return _at(open(path, "rb", buffering=-1 if buffered else 0), position)


def _reopen_text(buffer: Any, encoding: str, errors: str, position: int) -> Any:
    text = io.TextIOWrapper(buffer, encoding, errors)
    text.mode = "r"  # type: ignore[misc]
    return _at(text, position)


def _reopen_compressed(module: str, path: str, position: int) -> Any:
    return _at(importlib.import_module(module).open(path, "rb"), position)


def reduce_npz(_packer: Packer, archive: Any) -> Any:
    if archive.zip is None:
        raise PicklingError("it has been closed")
    return type(archive), (archive.zip.fp, True, archive.allow_pickle, archive.pickle_kwargs)


def reduce_library(_packer: Packer, library: Any) -> Any:
    """Its handle is only a number, which would cross without complaint and then mean nothing."""
    signatures = {
        name: {part: getattr(function, part) for part in ("argtypes", "restype", "errcheck")}
        for name, function in vars(library).items()
        if isinstance(function, library._FuncPtr)
    }
    is_file = library._name and os.path.isfile(library._name)
    name = os.path.abspath(library._name) if is_file else library._name
    uses_errno = bool(library._FuncPtr._flags_ & 8)
    return _load_library, (type(library), name, uses_errno, signatures)


def _load_library(cls: Any, name: str, uses_errno: bool, signatures: dict[str, Any]) -> Any:
    library = cls(name, use_errno=uses_errno)
    for function, signature in signatures.items():
        for part, value in signature.items():
            if value is not None or part == "restype":
                setattr(getattr(library, function), part, value)
    return library


def reduce_log_handler(packer: Packer, handler: logging.Handler) -> Any:
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    file = None
    if isinstance(handler, logging.FileHandler):
        if handler.stream and not packer.is_loose:
            # The same open file, as under fork: with a position each, lines would be overwritten.
            handler.flush()
            descriptor = handler.stream.fileno()
            if sys.platform == "win32":
                descriptor = importlib.import_module("msvcrt").get_osfhandle(descriptor)
            file = packer.lend(Handle.duplicate(descriptor))
        state.update(stream=None, mode="a")
    return _make_log_handler, (type(handler),), (state, file), None, None, _fill_log_handler


def _make_log_handler(cls: Any) -> Any:
    handler = cls.__new__(cls)
    logging.Handler.__init__(handler)
    return handler


def _fill_log_handler(handler: Any, packed: tuple[dict[str, Any], Handle | None]) -> None:
    state, file = packed
    vars(handler).update(state)
    if file:
        text = {"encoding": handler.encoding, "errors": handler.errors}
        handler.stream = open(as_descriptor(file), "a", **text)  # noqa: SIM115


def _detected_types(connection: Any) -> int:
    """`detect_types` cannot be read back, so see which converters get called."""
    sqlite3 = sys.modules["sqlite3"]
    converters = dict(sqlite3.converters)
    sqlite3.converters.update(TEXT=lambda _: True, PROBE=lambda _: True)
    try:
        cursor = connection.cursor()
        cursor.row_factory = None
        by_name = cursor.execute('select 0 as "x [probe]"').fetchall() == [(True,)]
        by_type = cursor.execute("select name from sqlite_master limit 1").fetchall() == [(True,)]
    finally:
        sqlite3.converters.clear()
        sqlite3.converters.update(converters)
    return int(by_name * sqlite3.PARSE_COLNAMES | by_type * sqlite3.PARSE_DECLTYPES)


def reduce_sqlite(_packer: Packer, connection: Any) -> Any:
    cursor = connection.cursor()
    cursor.row_factory = None
    query = "select cast(name as blob), cast(file as blob) from pragma_database_list"
    files = {name.decode(): file.decode() for name, file in cursor.execute(query).fetchall()}
    files.pop("temp", None)
    if not all(files.values()):
        raise PicklingError("its database is in memory")
    if connection.in_transaction:
        raise PicklingError("it has changes that are not committed")
    names = "row_factory", "text_factory", "isolation_level"
    attributes = {name: getattr(connection, name) for name in names}
    return _connect, (type(connection), files, _detected_types(connection), attributes)


def _connect(cls: Any, files: dict[str, str], detect_types: int, attributes: dict[str, Any]) -> Any:
    sqlite3 = importlib.import_module("sqlite3")
    connection = sqlite3.Connection.__new__(cls)
    address = Path(files.pop("main")).as_uri() + "?mode=rw"  # Never create an empty one.
    options = {"detect_types": detect_types, "uri": True, "check_same_thread": False}
    sqlite3.Connection.__init__(connection, address, **options)
    for name, file in files.items():
        connection.execute("attach database ? as ?", (file, name))
    for name, value in attributes.items():
        setattr(connection, name, value)
    return connection


def reduce_sqlite_cursor(_packer: Packer, cursor: Any) -> Any:
    return type(cursor), (cursor.connection,), (None, {"row_factory": cursor.row_factory})


def reduce_hdf5(_packer: Packer, node: Any) -> Any:
    if type(node).__module__.partition(".")[0] != "h5py":
        return NotImplemented
    file = node.file
    if file.mode != "r":
        raise PicklingError(WRITABLE)
    if not os.path.isfile(file.filename):
        raise PicklingError("it is not a file on disk, or the file has been removed")
    name = None if type(node).__name__ == "File" else node.name
    return _reopen_hdf5, (os.path.abspath(file.filename), file.swmr_mode, name)


def _reopen_hdf5(path: str, swmr: bool, name: str | None) -> Any:
    file = importlib.import_module("h5py").File(path, "r", swmr=swmr)
    return file if name is None else file[name]
