"""Ignores one warning for a block of code, on any thread."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def warning_ignored(text: str) -> Iterator[None]:
    """Ignore the warnings that begin with this text, and leave the other filters alone.

    `warnings.catch_warnings` would undo a filter that a cell adds meanwhile, and make Python forget
    which warnings it has shown already.
    """
    filters: Any = warnings.filters
    entry = "ignore", re.compile(re.escape(text)), Warning, None, 0
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A cell has reset the filters.
            filters.remove(entry)
