"""Ranges of memory, so that views which overlap here still do in a worker."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

LARGE = 1 << 20


class Span(NamedTuple):
    start: int
    end: int
    holder: Any


class Spans:
    """Which packed object holds an address, so that an array and a tensor on it stay one."""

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
    """For each owner whose views in one message overlap, the range that should cross whole.

    A view is its first address, the address after its last, and its own size.
    """
    plan = {}
    for owner, ranges in views.items():
        ranges.sort()
        reach, overlap = 0, False
        for start, end, _ in ranges:
            overlap |= start < reach
            reach = max(reach, end)
        if overlap and reach - ranges[0][0] <= max(LARGE, 4 * sum(r[2] for r in ranges)):
            plan[owner] = ranges[0][0], reach
    return plan
