"""Objects that are checked for changes together, at the speed of C."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from mpnb.base import log
from mpnb.state.modules import marks
from mpnb.state.modules.facets import Facet

Batches = tuple["Batch", ...]


class Batch:
    def __init__(self, facet: Facet, owners: list[Any], mark: marks.Mark | None = None) -> None:
        self.facet, self.owners = facet, owners
        self.marker = facet.marker(owners)
        self.mark = mark or self.marker()

    def is_unchanged(self) -> bool:
        try:
            return self.marker() == self.mark
        except RuntimeError:  # Another thread is changing one.
            return False


def _merged(batches: Iterable[Batch]) -> list[Batch]:
    by_facet: dict[Facet, list[Batch]] = collections.defaultdict(list)
    for batch in batches:
        by_facet[batch.facet].append(batch)
    return [
        Batch(facet, [o for b in some for o in b.owners], marks.joined(b.mark for b in some))
        for facet, some in by_facet.items()
    ]


class Summary:
    """Hundreds of batches as one for each facet, which is several times quicker to check.

    It is slow to make, so it is made only when the same batches are asked about again.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._asked: list[Batches] = []
        self._covered: dict[int, Batches] = {}  # By id.
        self._merged: list[Batch] = []

    def unchanged(self, groups: list[Batches]) -> set[int]:
        """The ids of groups in which nothing has changed. Any other may or may not have."""
        with log.ignoring(Exception, doing="checking all modules at once"):
            asked, self._asked = self._asked, groups
            if groups == asked and not self._covered.keys() >= set(map(id, groups)):
                merged = _merged(batch for group in groups for batch in group)
                self._merged, self._covered = merged, {id(group): group for group in groups}
            if all(batch.is_unchanged() for batch in self._merged):
                return set(self._covered)
        self.clear()
        return set()
