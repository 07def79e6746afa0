"""Track ranges of memory, so that views which overlap in the sender still do in the receiver."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

LARGE = 1 << 20


class Span(NamedTuple):
    """A range of addresses, and the object that holds the memory there."""

    start: int
    end: int
    holder: Any


class Spans:
    """Finds the packed object that holds an address, so that an array and its tensor stay one."""

    def __init__(self) -> None:
        self._spans: list[Span] = []

    def __len__(self) -> int:
        return len(self._spans)

    def add(self, span: Span) -> None:
        bisect.insort(self._spans, span, key=lambda entry: entry.start)

    def holding(self, start: int, end: int) -> Span | None:
        index = bisect.bisect_right(self._spans, start, key=lambda entry: entry.start) - 1
        return self._spans[index] if index >= 0 and end <= self._spans[index].end else None


def plan_overlaps(views: dict[int, list[tuple[int, int, int]]]) -> dict[int, tuple[int, int]]:
    """Return the range to send whole, for each owner whose views in one message overlap.

    `views` is keyed by the owner's id. A view is its first address, the address after its last, and
    its own size. A large range is left out if the views use little of it.
    """
    plan = {}
    for owner, ranges in views.items():
        ranges.sort()
        reach, overlap = 0, False
        for start, end, _ in ranges:
            overlap |= start < reach
            reach = max(reach, end)
        if overlap:
            first = ranges[0][0]
            used = sum(size for _, _, size in ranges)
            if reach - first <= max(LARGE, 4 * used):
                plan[owner] = first, reach
    return plan
