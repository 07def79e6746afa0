"""Estimates how long a job has left, from its recent items and those that are running."""

from __future__ import annotations

import time

from mpnb.pools.in_kernel.progress import Progress

# Below this many seconds for an item, a look at the workers often finds them between two items.
_LONG_ITEM = 0.1
# An item that has run for this many times the longest of the recent ones may never end.
_OVERDUE = 2
_FRESH = 1.0  # Seconds for which an estimate can stand in for a new one.


def estimate(job: Progress, left: int, ages: list[float], rate: float) -> float | None:
    """Return the seconds until the `left` unfinished items are done, or None if no one can tell.

    `ages` says how long each running item has run, so its length is how many run at once.
    """
    seconds, made_at = job.last_estimate
    # Its workers are between items, or their results are on the way, which changes nothing.
    if not ages and seconds is not None and (age := time.monotonic() - made_at) < _FRESH:
        return max(0.0, seconds - age)
    seconds = _from_items(job, left, ages, rate)
    if ages:
        job.last_estimate = seconds, time.monotonic()
    return seconds


def _from_items(job: Progress, left: int, ages: list[float], rate: float) -> float | None:
    spans = [span for strip in job.strips.copy().values() for span in strip.spans.copy()]
    spans = [span for span in spans if not span.failed]
    # A loader works ahead of its loop, so the loop's own rate is what counts.
    if job.unit == "batches" or not (spans and ages):
        return left / rate
    usual = sum(span.end - span.start for span in spans) / sum(span.items for span in spans)
    longest = max((span.end - span.start) / span.items for span in spans)
    patience = max(_OVERDUE * longest, longest + 2)
    on_time = [age for age in ages if age < patience]
    waiting = max(0, left - len(ages))
    if not on_time or (len(on_time) < len(ages) and not waiting):
        return None
    if usual < _LONG_ITEM:
        return left / rate
    # The waiting items are dealt in turn, beginning with the worker that will be free first.
    free_in = sorted(max(0.0, usual - age) for age in on_time)
    turns, extra = divmod(waiting, len(free_in))
    return max(free + usual * (turns + (n < extra)) for n, free in enumerate(free_in))
