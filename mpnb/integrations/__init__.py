"""What each library adds to the tables of settings and reducers. No file imports its library."""

from __future__ import annotations

from mpnb.base.host import host
from mpnb.integrations import (
    codecs,
    jax,
    lmdb,
    logging,
    matplotlib,
    netcdf4,
    numeric,
    pandas,
    stdlib,
    tables,
    torch,
    warnings,
)
from mpnb.transfer import reducers, settings


def extend_tables() -> None:
    for library in stdlib, codecs, warnings, logging, numeric, pandas, matplotlib, jax, torch:
        settings.SETTINGS.update(library.SETTINGS)
    reducers.extend({**lmdb.REDUCERS, **netcdf4.REDUCERS, **tables.REDUCERS})
    if not host.in_worker:
        codecs.registries()  # The search is quick while the process is small.
