"""Times the everyday notebooks in notebooks/ under plain fork and under mpnb.

Each defines `step`: an epoch, or a new pool. It is run from top to bottom with no pause, in a
kernel of its own, and then `step` five times. Every side must give the first side's results.
"""

import contextlib
import statistics
import sys
import time
from pathlib import Path

import psutil

from tests.kernel import Kernel
from tests.test_conformance import cells_of

NOTEBOOKS = {path.stem: path for path in sorted(Path(__file__).with_name("notebooks").glob("*.py"))}
# The most that each figure may be, as a ratio to fork's.
GOALS = {
    "template": {"step": 2, "whole": 2, "memory": 2.5},
    "spares": {"step": 2, "whole": 2.5, "memory": 3.5},
}
# Where there is no fork, the peer is mpnb with no warm start.
GOALS_WITHOUT_FORK = {"spares": {"step": 0.2, "whole": None, "memory": None}}
_WARM_START = {"template": True, "spares": "spares", "cold": False}
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_STEPS = """
_times, _results = [], []
for _ in range(5):
    _began = __import__("time").perf_counter()
    _results.append(step())
    _times.append(__import__("time").perf_counter() - _began)
"""


def _memory(processes):
    """Proportional, where the system tells, so that shared pages count once."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = (
                process.memory_full_info() if sys.platform == "linux" else process.memory_info()
            )
            total += getattr(memory, "pss", memory.rss)
    return total


def _measure(path, side):
    is_ours = side != "fork"
    with Kernel("spawn" if is_ours else "fork", env=_OFFLINE, load=False, tidy=False) as kernel:
        began = time.perf_counter()
        if is_ours:
            kernel.run(f"%load_ext mpnb\n%config Mpnb.warm_start = {_WARM_START[side]!r}")
        for cell in *cells_of(path.read_text(encoding="utf-8")), _STEPS:
            kernel.run(cell, timeout=600)
        whole = time.perf_counter() - began
        memory = _memory([kernel.process, *kernel.descendants()])
        times, results = kernel.value("_times, repr(_results)")
    return {"step": statistics.median(times[2:]), "whole": whole, "memory": memory}, results


def measure(names):
    """Rows of a title, a peer, mpnb's figure, the peer's, and the most that their ratio may be."""
    peer, goals = ("fork", GOALS) if sys.platform == "linux" else ("cold", GOALS_WITHOUT_FORK)
    for name in names:
        print(name, file=sys.stderr)
        theirs, expected = _measure(NOTEBOOKS[name], peer)
        for side, most in goals.items():
            ours, results = _measure(NOTEBOOKS[name], side)
            assert results == expected, f"{name} gave {results} with {side}, and not {expected}"
            for kind in ours:
                yield f"{name}, {side}, {kind}", peer, ours[kind], theirs[kind], most[kind], kind
