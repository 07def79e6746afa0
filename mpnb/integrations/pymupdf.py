"""Opens PDF documents again in workers, if they have not been changed since they were opened."""

from __future__ import annotations

import importlib
from pickle import PicklingError
from typing import Any

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.locating import NOT_ON_DISK, path_named


def _reduce_document(_pickler: BasePickler, document: Any) -> Reduction:
    if document.is_closed or not document.is_pdf:
        return NOT_IMPLEMENTED
    if document.is_dirty:
        raise PicklingError("it has been changed since it was opened")
    if (document.metadata or {}).get("encryption") or document.is_encrypted:
        raise PicklingError("it is encrypted, and its password is not kept")
    if document.stream:
        return _reopen, (None, bytes(document.stream))
    if not document.name:
        raise PicklingError(NOT_ON_DISK)
    return _reopen, (path_named(document.name), None)


def _reopen(path: str | None, data: bytes | None) -> object:
    return importlib.import_module("pymupdf").open(path, data, "pdf")


REDUCERS = {"pymupdf.Document": _reduce_document}
