"""Arrow's threads, and its buffers, in which pandas keeps strings."""

from __future__ import annotations

import os

from mpnb.serialize import arrow
from mpnb.state.settings import (
    Table,
    accessors,
    threads,
    unless_default,
)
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

REDUCERS = {
    "pyarrow.lib.Buffer": arrow.reduce_buffer,
    **{
        f"pyarrow.lib.{name}": arrow.note_owner
        for name in ("Table", "RecordBatch", "ChunkedArray", "Array")
    },
}
