"""What each library adds to the tables of settings and reducers. No file imports its library."""

from __future__ import annotations

from mpnb.base.host import host
from mpnb.integrations import (
    abc,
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
from mpnb.namespace import ownership
from mpnb.serialize import reducers
from mpnb.state import settings


def extend_tables() -> None:
    for library in stdlib, abc, codecs, warnings, logging, numeric, pandas, matplotlib, jax, torch:
        settings.SETTINGS.update(library.SETTINGS)
    reducers.extend({**lmdb.REDUCERS, **netcdf4.REDUCERS, **tables.REDUCERS})
    ownership.is_users("logging")  # The first call is slow. Here a template makes it for all.
    if not host.in_worker:
        codecs.registries()  # The search is quick while the process is small.
