"""Copies Numba's number of threads to workers."""

from __future__ import annotations

import sys
from types import ModuleType

from mpnb.state.settings import Table, threads, unless_default


def _numba_threads(numba: ModuleType) -> int | None:
    # Asking would start its threads, after which it is not safe to fork.
    if not getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False):
        return None
    return unless_default(numba.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


SETTINGS: Table = {
    "Numba threads": threads("numba", _numba_threads),
}
