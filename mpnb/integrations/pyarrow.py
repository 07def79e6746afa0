"""Copies Arrow's thread counts, registers reducers for its buffers, and reopens Parquet files."""

from __future__ import annotations

import os
import weakref
from pickle import PicklingError
from typing import Any

from mpnb.base.patching import Stock, patcher
from mpnb.serialize import arrow
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction
from mpnb.serialize.locating import NOT_ON_DISK, require_same_machine
from mpnb.state.own_files import file_version
from mpnb.state.settings import Table, accessors, threads, unless_default
from mpnb.system import machine

SETTINGS: Table = {
    "Arrow threads": threads(
        "pyarrow",
        lambda m: unless_default(m.cpu_count(), machine.cores(), os.cpu_count()),
        "cpu_count",
        "set_cpu_count",
    ),
    "Arrow I/O threads": accessors("pyarrow", "io_thread_count", "set_io_thread_count"),
}

# The path, the options and the version of each open `ParquetFile`, which keeps none of them.
_opened: weakref.WeakKeyDictionary[object, tuple[str, dict[str, object], object]] = (
    weakref.WeakKeyDictionary()
)


def _note_parquet(stock: Stock, file: object, source: object, **options: object) -> None:
    """Open a `ParquetFile`, and note how, if it is a local file."""
    stock(file, source, **options)
    if (
        isinstance(source, str | os.PathLike)
        and not options.get("filesystem")
        and os.path.isfile(source)
    ):
        path = os.path.abspath(source)
        _opened[file] = path, options, file_version(path)


def _reduce_parquet(_pickler: BasePickler, file: Any) -> Reduction:
    require_same_machine()
    if file not in _opened or file.closed:
        raise PicklingError(f"{NOT_ON_DISK}, or it was opened before mpnb was loaded")
    path, options, version = _opened[file]
    if file_version(path) != version:
        raise PicklingError(f"{path} has changed since the notebook opened it")
    return _reopen_parquet, (type(file), path, options)


def _reopen_parquet(kind: type, path: str, options: dict[str, object]) -> object:
    return kind(path, **options)


def patch() -> None:
    patcher.wrap("pyarrow.parquet.core", "ParquetFile.__init__", _note_parquet)


REDUCERS = {
    "pyarrow.parquet.core.ParquetFile": _reduce_parquet,
    "pyarrow.lib.Buffer": arrow.reduce_buffer,
    **{
        f"pyarrow.lib.{name}": arrow.note_owner
        for name in ("Table", "RecordBatch", "ChunkedArray", "Array")
    },
}
