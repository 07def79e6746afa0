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
    """The number and timing of some consecutive items. All but the last were quick."""

    items: int
    began: float
    last_began: float
    ended: float
    input: str | None  # The last item's input, if that was put into words where it ran.


def call_prefix(function: object) -> str:
    """Return how the text of a call begins: `f(`, or `f(..., ` for a partial with arguments."""
    is_after_others = isinstance(function, functools.partial) and function.args
    return f"{popen.name_of(function)}({'..., ' if is_after_others else ''}"


def input_text(prefix: str, way: int, item: Any) -> str:
    """Return one item's call as text, such as `f(3, scale=2)`.

    `prefix` comes from `call_prefix`. For a task of one call, `item` is its args and kwargs.
    """
    if way == FOR_EACH:
        if type(item) is int and -(1 << 64) < item < 1 << 64:
            return f"{prefix}{item})"
        return inputs.call_text(prefix, [item], {})
    if way == FOR_EACH_TUPLE:
        if isinstance(item, tuple | list):  # To iterate over anything else could use it up.
            return inputs.call_text(prefix, item, {})
        return f"{prefix}*{inputs.value_text(item)})"
    if way == ONCE:
        return inputs.call_text(prefix, *item)
    return inputs.call_text(call_prefix(item[0]), *item[1:])


class ItemRunner:
    """Calls a task's function on each item, and keeps the slot up to date as it goes.

    In a long chunk, `report` is called with the items finished so far, so that their results need
    not wait for the chunk's end.
    """

    def __init__(self, slot: Slot, report: Callable[[ItemRunner, FinishedItems], object]) -> None:
        self._slot, self._report = slot, report
        self.values: list[object] = []  # The results of all the items that have finished.
        self.reported = 0  # How many of those have been passed to `report`.
        # When the first unreported item began, and when the latest item did.
        self.began = self.last_began = 0.0

    def perform(
        self, call: tuple[Any, int, Any], first: int, stop: int, names_inputs: bool, seconds: float
    ) -> Any:
        """Run items `first` to `stop` and return their results, or a single call's result.

        Finished items are reported after every `seconds` of work, if more items remain. With
        `names_inputs`, each input is written to the slot, as no one else can tell what it is.
        """
        __tracebackhide__ = True
        function, way, arguments = call
        slot, clock = self._slot, time.time
        prefix = call_prefix(function) if names_inputs else ""
        values = self.values = []
        self.reported = 0
        slot.item_since = self.began = began = now = clock()
        due = now + seconds
        try:
            if way == ONCE:
                if names_inputs:
                    slot.input = encode(input_text(prefix, way, arguments))
                slot.item = 0
                return function(*arguments[0], **arguments[1])
            items = enumerate(arguments[first:stop], first)
            one_each = way == FOR_EACH
            while True:
                # This loop is terse for speed: each line adds to the cost of a very short item.
                for slot.item, item in items:
                    if names_inputs:
                        slot.input = encode(input_text(prefix, way, item))
                    began = now
                    values.append(function(item) if one_each else function(*item))
                    if (now := clock()) > due:
                        break
                if len(values) == stop - first:
                    return values
                slot.item, self.last_began = NO_ITEM, began
                self._report(self, self.finished_items(len(values) - self.reported, now))
                self.reported = len(values)
                slot.item_since = self.began = now = clock()
                due = now + seconds
        finally:
            slot.item, self.last_began = NO_ITEM, began

    def report_finished(self) -> None:
        """After a failure, report the quick items that finished just before it."""
        if count := len(self.values) - self.reported:
            self._report(
                self, FinishedItems(count, self.began, self.last_began, self.last_began, None)
            )

    def finished_items(self, items: int, ended: float) -> FinishedItems:
        text = self._slot.input.decode(errors="replace") or None
        return FinishedItems(items, self.began, self.last_began, ended, text)
