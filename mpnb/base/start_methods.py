"""Names the packages that start processes, and tells which start method is in force."""

from __future__ import annotations

import multiprocessing

PACKAGES = ("multiprocessing", "multiprocess")  # The second is a fork, with the same layout.


def start_method() -> str:
    """Return the start method without fixing it, as `get_start_method()` would fix it."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]
