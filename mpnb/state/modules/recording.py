"""Collects the changes that are made to packages while an import or a cell runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpnb.state.modules import baseline, changes
from mpnb.state.modules.accessors import Contents
from mpnb.state.modules.baseline import Package, Part
from mpnb.state.modules.changes import Change

Scope = Callable[[Package], bool]  # Picks the packages to compare.


def everything(_package: Package) -> bool:
    return True


class Recording:
    """Collects the changes that are made from now on to the packages in a scope."""

    def __init__(self, scope: Scope = everything, *, is_polled: bool = False) -> None:
        """Start recording. `is_polled` says that nothing has changed since the last poll."""
        self._scope = scope
        self._before: dict[Part, Contents] = {}
        found = self.take(is_polled=is_polled)
        # The changes that had been made before the recording began.
        self.earlier = [change for _, of_object in found for change in of_object]

    def take(
        self, scope: Scope = everything, *, is_polled: bool = False
    ) -> list[tuple[Package, list[Change]]]:
        """Return the changes since the last call, as a list for each object, with its package."""
        found = []
        with baseline.lock:
            for package in list(baseline.packages.values()):
                if not (self._scope(package) and scope(package)):
                    continue
                touched = baseline.touched(package) if is_polled else baseline.poll(package)
                for owner, accessor in touched:
                    part = id(owner), accessor
                    now = accessor.read(owner)
                    before: Any = self._before.get(part, baseline.original(owner, accessor))
                    if of_object := changes.between(owner, accessor, before, now):
                        found.append((package, of_object))
                        self._before[part] = now
        return found
