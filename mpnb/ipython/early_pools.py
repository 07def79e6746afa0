"""Warns of pools and executors that were made before mpnb was loaded, and so do without it."""

from __future__ import annotations

import gc
import sys
from concurrent.futures import ProcessPoolExecutor

from mpnb.base import journal
from mpnb.base.errors import message
from mpnb.base.host import host
from mpnb.base.start_methods import PACKAGES


def _with_subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_with_subclasses, type.__subclasses__(cls)))


def _is_open_and_stock(pool: object) -> bool:
    state = vars(pool)
    # A pool from before a reload of mpnb has mpnb's stand-ins, and still works.
    if any(str(getattr(part, "__module__", "")).startswith("mpnb.") for part in state.values()):
        return False
    return state.get("_state") == "RUN" or state.get("_shutdown_thread") is False


def _find() -> list[object]:
    """Search the garbage collector's objects for open pools and executors that lack mpnb."""
    if not any(f"{package}.synchronize" in sys.modules for package in PACKAGES):
        return []  # Every pool has a lock, so this spares most notebooks the search.
    kinds = _with_subclasses(ProcessPoolExecutor)
    for package in PACKAGES:
        if module := sys.modules.get(f"{package}.pool"):
            kinds |= _with_subclasses(module.Pool) - _with_subclasses(module.ThreadPool)
    pools = (value for value in gc.get_referrers(*kinds) if type(value) in kinds)
    return list(filter(_is_open_and_stock, pools))


def warn() -> None:
    for pool in _find():
        kind = type(pool).__name__
        names = (n for n, value in host.main_namespace.items() if value is pool and n[:1] != "_")
        name = next(names, None)
        ending = "shutdown" if isinstance(pool, ProcessPoolExecutor) else "terminate"
        end_it = f"call `{name}.{ending}()`" if name else f"call its `{ending}()`"
        subject = f"`{name}` ({kind})" if name else f"A {kind}"
        text = (
            f"{subject} was made before mpnb was loaded, "
            "so mpnb does not cover it: given a function from a cell, it may still hang or break."
        )
        journal.say(
            message(text, to_fix_it=f"{end_it} and make it again; next time, load mpnb first")
        )
