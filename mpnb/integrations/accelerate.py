"""Makes Accelerate join the ranks of `mpnb.launch` on a machine with no GPU."""

from __future__ import annotations

import os
import sys

from mpnb.base.patching import Stock, patcher
from mpnb.workers.in_worker.bootstrap import this_worker


def _join_ranks_on_the_cpu(stock: Stock, state: object, *args: object, **kwargs: object) -> None:
    """Set `ACCELERATE_USE_CPU` in a rank that has no accelerator.

    Without it, ranks that were not told `cpu=True` would each train alone, and not say so.
    """
    if this_worker.kind == "rank" and os.environ.get("WORLD_SIZE", "1") != "1":
        has_device = sys.modules["torch"].accelerator.is_available() or "torch_xla" in sys.modules
        if not has_device:
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    stock(state, *args, **kwargs)


def patch() -> None:
    patcher.wrap("accelerate.state", "AcceleratorState.__init__", _join_ranks_on_the_cpu)
