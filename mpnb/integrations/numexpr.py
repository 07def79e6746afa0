"""Copies NumExpr's number of threads to workers."""

from __future__ import annotations

from mpnb.state.settings import Table, threads, unless_default

SETTINGS: Table = {
    "NumExpr threads": threads(
        "numexpr", lambda m: unless_default(m.get_num_threads(), m.nthreads)
    ),
}
