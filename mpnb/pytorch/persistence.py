"""Warns, in the kernel, when a loader's persistent workers have an out-of-date value.

They keep what they started with. The reducer that leaves them out of a loader's pickle is here too.
"""

from __future__ import annotations

import time
from types import FunctionType
from typing import TYPE_CHECKING

from mpnb.base import journal
from mpnb.namespace import scripts, serials
from mpnb.namespace.scripts import variables
from mpnb.serialize import reducers
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.inspection import survey
from mpnb.state.sender import GlobalsSender
from mpnb.state.staleness import SentValue, StalenessCheck

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

PARTS = ("dataset", "collate_fn", "worker_init_fn")  # All of a loader that its workers get.
_FIX = "make a new DataLoader, set persistent_workers=False, or keep it in a multiprocessing.Value"


def parts_of(loader: DataLoader) -> dict[str, object]:
    return {name: getattr(loader, name) for name in PARTS}


def _fetching_parts(loader: DataLoader) -> dict[str, object]:
    """Return the parts of a loader that are used in every epoch, by the names to report.

    `worker_init_fn` runs once, so a later change to it would not matter anyway.
    """
    return {f"loader.{name}": getattr(loader, name) for name in ("dataset", "collate_fn")}


class SentToWorkers:
    """What one set of workers was given: the loader's parts, and the globals that those read."""

    def __init__(self, loader: DataLoader, sender: GlobalsSender, title: str) -> None:
        self._title, self._staleness = title, StalenessCheck()
        values = _fetching_parts(loader)
        with sender.lock:
            reads = survey(list(values.values())).reads
            sender.reach(reads)
            bindings = sender.reached(reads.names)
            lent = [
                handle for pickled in sender.snapshot.pickles.values() for handle in pickled.handles
            ]
        names = [n for n, b in bindings.items() if serials.is_user_name(n) and not b.refusal]
        self._code_by_name = {name: _code_of(variables[name]) for name in names}
        values |= {name: variables[name] for name in names if not bindings[name].rebuilt}
        self._staleness.sent_values = {
            name: SentValue(value, lent) for name, value in values.items()
        }

    def warn_if_stale(self, loader: DataLoader) -> None:
        """Report each of those values that has changed since the workers started."""
        since = time.perf_counter()
        values = {name: variables[name] for name in self._code_by_name if name in variables}
        changed = self._staleness.changed(values | _fetching_parts(loader), idle=True, since=since)
        changed += [
            name for name, value in values.items() if _code_of(value) != self._code_by_name[name]
        ]
        for name in dict.fromkeys(changed):
            text = (
                f"`{scripts.bare(name)}` has changed since the persistent workers of "
                f"{self._title} started, so they still have the old value."
            )
            journal.finding("stale_value", text, _FIX, about=(self._title, name))


def _code_of(value: object) -> object:
    """Return a function's code, to compare: a snapshot omits that of a function from a module."""
    return value.__code__ if type(value) is FunctionType else None


def reduce_loader(pickler: BasePickler, loader: DataLoader) -> Reduction:
    """Pickle a loader without its running workers, which belong to this process."""
    if vars(loader).get("_iterator") is None:
        return NOT_IMPLEMENTED
    reduction = reducers.whole_dictionary(pickler, loader)
    reduction[2]["_iterator"] = None
    return tuple(reduction)
