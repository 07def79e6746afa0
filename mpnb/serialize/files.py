"""Pickle open files, and what holds one: `.npz` archives, ctypes libraries and log handlers.

The receiver opens a file for reading again, so that it has a position of its own. A file that
appends is shared, and any other that is open for writing is refused.
"""

from __future__ import annotations

import importlib
import io
import logging
import os
import sys
from pickle import PicklingError, UnpicklingError
from typing import TYPE_CHECKING, Any

from mpnb.serialize import remote_logs, text_files
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Call, Reduction
from mpnb.serialize.locating import NOT_ON_DISK, path_of
from mpnb.serialize.locating import WRITABLE as WRITABLE
from mpnb.system import Handle, as_descriptor

if TYPE_CHECKING:
    import ctypes


_COMPRESSED_FILE_PARTS = "fileobj", "myfileobj", "_fp", "_buffer", "_closefp", "_lock"
_USES_ERRNO = 8  # ctypes' `FUNCFLAG_USE_ERRNO`.


def reduce_stream(pickler: BasePickler, stream: Any) -> Reduction:
    """Reduce a file object. Each layer (text, buffer, raw file) is reduced in its own turn."""
    for name in ("stdout", "stderr"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    kind = type(stream)
    if kind.__name__ == "OutStream":
        return getattr, (sys, stream.name)
    if kind is io.TextIOWrapper and getattr(stream, "name", None) in ("<stdout>", "<stderr>"):
        return getattr, (sys, stream.name[1:-1])  # A forked worker has replaced it in `sys`.
    if not (kind.__module__ == "_io" or _compression_of(kind)) or hasattr(stream, "getvalue"):
        return NOT_IMPLEMENTED
    if stream.closed:
        return _closed_file, (getattr(stream, "name", ""),)
    if stream.writable():
        return _reduce_appending(pickler, stream)
    if kind is io.TextIOWrapper:
        if not stream.seekable():
            raise PicklingError(NOT_ON_DISK)
        return _reduce_text(stream, stream.buffer, text_files.position_of(stream))
    if kind is io.FileIO:
        path, inode = path_of(stream.fileno(), stream.name), os.fstat(stream.fileno()).st_ino
        name = path if isinstance(stream.name, int) else stream.name
        return _reopen, (path, name, inode, stream.tell())
    if kind is io.BufferedReader:
        size = stream.__sizeof__() - kind.__basicsize__  # No attribute gives the buffer's size.
        return _buffer, (stream.raw, size, stream.tell())
    return _reduce_compressed(stream)


def _lend(pickler: BasePickler, file: io.IOBase) -> Call:
    """Lend the receiver the same open file, as under fork.

    If each process had a position of its own, they would overwrite each other's lines.
    """
    file.flush()
    descriptor = file.fileno()
    if sys.platform == "win32":
        descriptor = importlib.import_module("msvcrt").get_osfhandle(descriptor)
    return pickler.lend_copy(descriptor)


def _reduce_appending(pickler: BasePickler, stream: Any) -> Reduction:
    """Share a file that appends without holding lines back, and refuse any other writable file.

    With such a file no process overwrites another, and none loses a line when it ends.
    """
    is_text = type(stream) is io.TextIOWrapper
    raw = stream
    if is_text and stream.line_buffering:
        raw = getattr(stream.buffer, "raw", stream.buffer)
    elif is_text and stream.write_through:
        raw = stream.buffer
    if type(raw) is not io.FileIO or raw.mode != "ab" or not pickler.downward:
        raise PicklingError(WRITABLE)
    is_buffered = is_text and stream.buffer is not raw
    binary = Call(_append_to, _lend(pickler, stream), raw.name, is_buffered)
    return _reduce_text(stream, binary, None) if is_text else binary.reduction


def _append_to(handle: Handle, name: object, buffered: bool) -> object:
    file = io.FileIO(as_descriptor(handle), "ab")
    file.name = name
    return io.BufferedWriter(file) if buffered else file


def _closed_file(name: object) -> object:
    with open(os.devnull, "rb", buffering=0) as file:
        file.name = name
    return file


def _seek(file: io.IOBase, position: int) -> object:
    file.seek(position)
    return file


def _reopen(path: str, name: object, inode: int, position: int) -> object:
    file = io.FileIO(path)
    file.name = name
    if os.fstat(file.fileno()).st_ino != inode:
        file.close()
        raise UnpicklingError(f"{path} has been replaced since the notebook opened it")
    return _seek(file, position)


def _buffer(raw: io.RawIOBase, size: int, position: int) -> object:
    return _seek(io.BufferedReader(raw, size), position)


def _reduce_text(text: io.TextIOWrapper, buffer: object, position: int | None) -> Reduction:
    newline = text_files.newline_of(text)
    options = text.encoding, text.errors, newline, text.line_buffering, text.write_through
    return _reopen_text, (buffer, options, position), vars(text) or None


def _reopen_text(buffer: Any, options: Any, position: int | None) -> object:
    text = io.TextIOWrapper(buffer, *options)
    return _seek(text, position) if position else text


def _compression_of(kind: type) -> str | None:
    """Return "gzip", "bz2" or "lzma" if the class is, or derives from, that module's file."""
    modules = (base.__module__ for base in kind.__mro__ if base.__name__.endswith("File"))
    return next((module for module in modules if module in ("gzip", "bz2", "lzma")), None)


def _reduce_compressed(stream: Any) -> Reduction:
    module = _compression_of(type(stream))
    inner = stream.fileobj if module == "gzip" else stream._fp
    if not isinstance(getattr(inner, "raw", inner), io.FileIO):
        raise PicklingError(NOT_ON_DISK)
    options = stream._buffer.raw._decomp_args if module == "lzma" else {}
    path = path_of(inner.fileno(), inner.name)
    added = {}
    if type(stream).__module__ != module:  # A subclass may have attributes of its own.
        added = {k: v for k, v in vars(stream).items() if k not in _COMPRESSED_FILE_PARTS}
    return _reopen_compressed, (type(stream), path, options, stream.tell(), added)


def _reopen_compressed(
    kind: type, path: str, options: dict[str, object], position: int, added: dict[str, object]
) -> object:
    file = importlib.import_module(str(_compression_of(kind))).open(path, "rb", **options)
    file.seek(position)
    file.__class__ = kind
    vars(file).update(added)
    return file


def reduce_npz(_pickler: BasePickler, archive: Any) -> Reduction:
    if archive.zip is None:
        raise PicklingError("it has been closed")
    return type(archive), (archive.zip.fp, True, archive.allow_pickle, archive.pickle_kwargs)


def reduce_library(_pickler: BasePickler, library: ctypes.CDLL) -> Reduction:
    """Reduce a ctypes library to its name and its functions' signatures, to be loaded again.

    Its handle is only a number, which would cross without complaint and then mean nothing.
    """
    signatures = {
        name: {part: getattr(function, part) for part in ("argtypes", "restype", "errcheck")}
        for name, function in vars(library).items()
        if isinstance(function, library._FuncPtr)
    }
    is_file = library._name and os.path.isfile(library._name)
    name = os.path.abspath(library._name) if is_file else library._name
    uses_errno = bool(library._FuncPtr._flags_ & _USES_ERRNO)
    return _load_library, (type(library), name, uses_errno, signatures)


def _load_library(cls: type, name: str, uses_errno: bool, signatures: dict[str, Any]) -> object:
    library = cls(name, use_errno=uses_errno)
    for function, signature in signatures.items():
        for part, value in signature.items():
            if value is not None or part == "restype":
                setattr(getattr(library, function), part, value)
    return library


def reduce_log_handler(pickler: BasePickler, handler: logging.Handler) -> Reduction:
    """Reduce a log handler, with a new lock. A `FileHandler` shares its open file if it can."""
    if pickler.is_remote and pickler.downward and isinstance(handler, logging.FileHandler):
        return remote_logs.reduce_handler(handler)
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    file = None
    if isinstance(handler, logging.FileHandler):
        if handler.stream and not pickler.is_queue_item:
            file = _lend(pickler, handler.stream)
        state.update(stream=None, mode="a")
    return _make_log_handler, (type(handler),), (state, file), None, None, _fill_log_handler


def _make_log_handler(cls: Any) -> object:
    handler = cls.__new__(cls)
    logging.Handler.__init__(handler)
    return handler


def _fill_log_handler(handler: Any, packed: tuple[dict[str, object], Handle | None]) -> None:
    state, file = packed
    vars(handler).update(state)
    if file:
        text = {"encoding": handler.encoding, "errors": handler.errors}
        handler.stream = open(as_descriptor(file), "a", **text)  # noqa: SIM115
