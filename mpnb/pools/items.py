"""Runs a task's items one by one, in a worker or in the kernel, and says which one is running."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from mpnb.channel.slot import NO_ITEM, Slot, encode
from mpnb.start.in_kernel import popen
from mpnb.state.payloads import FOR_EACH, FOR_EACH_TUPLE, ONCE
from mpnb.workers import inputs


class FinishedItems(NamedTuple):
    """Items in a row. All but the last were quick."""

    items: int
    began: float
    last_began: float
    ended: float
    input: str | None  # The last one's, if it was named where it ran.


def opening_of(function: object) -> str:
    """Its name and `(`, and then `..., ` if a `partial` has put other arguments first."""
    is_after_others = isinstance(function, functools.partial) and function.args
    return f"{popen.name_of(function)}({'..., ' if is_after_others else ''}"


def input_text(opening: str, way: int, item: Any) -> str:
    """`opening` is from `opening_of`. For a task of one call, `item` is its args and kwargs."""
    if way == FOR_EACH:
        if type(item) is int and -(1 << 64) < item < 1 << 64:
            return f"{opening}{item})"
        return inputs.call_text(opening, [item], {})
    if way == FOR_EACH_TUPLE:  # To iterate over anything else could use it up.
        if isinstance(item, tuple | list):
            return inputs.call_text(opening, item, {})
        return f"{opening}*{inputs.value_text(item)})"
    if way == ONCE:
        return inputs.call_text(opening, *item)
    return inputs.call_text(opening_of(item[0]), *item[1:])


class Run:
    """`report` is told of each stretch of `seconds` or more that is followed by another."""

    def __init__(self, slot: Slot, report: Callable[[Run, FinishedItems], object]) -> None:
        self._slot, self._report = slot, report
        self.values: list[Any] = []  # Of all the items that have finished.
        self.reported = 0  # How many of them.
        self.began = self.last_began = 0.0

    def perform(
        self, call: tuple[Any, int, Any], first: int, stop: int, names: bool, seconds: float
    ) -> Any:
        """With `names`, each input is put in the slot, as no one else can tell what it is."""
        __tracebackhide__ = True
        function, way, arguments = call
        slot, clock = self._slot, time.time
        opening = opening_of(function) if names else ""
        values = self.values = []
        self.reported = 0
        slot.item_since = self.began = began = now = clock()
        due = now + seconds
        try:
            if way == ONCE:
                if names:
                    slot.input = encode(input_text(opening, way, arguments))
                slot.item = 0
                return function(*arguments[0], **arguments[1])
            items = enumerate(arguments[first:stop], first)
            one_each = way == FOR_EACH
            while True:
                for slot.item, item in items:  # Tiny items feel each line of this.
                    if names:
                        slot.input = encode(input_text(opening, way, item))
                    began = now
                    values.append(function(item) if one_each else function(*item))
                    if (now := clock()) > due:
                        break
                if len(values) == stop - first:
                    return values
                slot.item, self.last_began = NO_ITEM, began
                self._report(self, self.stretch(len(values) - self.reported, now))
                self.reported = len(values)
                slot.item_since = self.began = now = clock()
                due = now + seconds
        finally:
            slot.item, self.last_began = NO_ITEM, began

    def report_finished(self) -> None:
        """After a failure, the quick items that came just before it."""
        if count := len(self.values) - self.reported:
            self._report(
                self, FinishedItems(count, self.began, self.last_began, self.last_began, None)
            )

    def stretch(self, items: int, ended: float) -> FinishedItems:
        text = self._slot.input.decode(errors="replace") or None
        return FinishedItems(items, self.began, self.last_began, ended, text)
