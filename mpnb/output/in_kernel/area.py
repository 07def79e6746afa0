"""Keeps what workers have put in one cell's output, limits it, and lets each clear its own.

A front end can only clear a whole cell. So when one worker clears, the cell is redrawn: it is
cleared, and what the other workers had there is sent again.
"""

from __future__ import annotations

import collections
import itertools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpnb.base.host import Origin, host

Content = dict[str, Any]  # Of a message in Jupyter's protocol.

BURST = 400_000  # Characters that a cell's workers may print at once,
PER_SECOND = 20_000  # and how fast that allowance grows back.
DISPLAY_BURST, DISPLAYS_PER_SECOND = 1000, 20
_DISPLAY_BYTES = 50_000  # A larger display counts as several.
_TAIL = 1500  # Characters from the end of a flood that are still shown.
# For what is sent again or updated. Jupyter drops output past 1,000 messages or 1 MB a second.
_MESSAGES_PER_SECOND, _TEXT_PER_MESSAGE = 200, 2000
_BACKLOG = 100  # With more updates than this waiting, those of displays that are gone are dropped.


class _Allowance:
    """A token bucket: it holds up to `burst`, refills at a steady rate, and can go into debt."""

    def __init__(self, burst: int, per_second: int) -> None:
        self._burst, self._per_second = burst, per_second
        self._left, self._as_of = float(burst), time.monotonic()

    @property
    def left(self) -> float:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._as_of) * self._per_second)
        self._as_of = now
        return self._left

    def spend(self, amount: float) -> None:
        self._left = max(self.left - amount, -self._burst)


@dataclass
class _Output:
    """A piece of text or a display, kept in case the cell is redrawn."""

    source: int
    position: int  # Where it goes in the cell when that is redrawn.
    kind: str
    content: Content
    cost: float  # In characters for text, and in displays otherwise.


def _display_id(content: Content) -> object:
    return content.get("transient", {}).get("display_id")


def _display_cost(size: int) -> float:
    return max(1, size / _DISPLAY_BYTES)


class OutputArea:
    """The output of all the workers of one cell. A `source` is a number for one worker."""

    def __init__(self, origin: Origin) -> None:
        self._cell = weakref.ref(origin)
        self.unfinished_line: tuple[int, str] | None = None  # Its source and its stream.
        self._characters = _Allowance(BURST, PER_SECOND)
        self._displays = _Allowance(DISPLAY_BURST, DISPLAYS_PER_SECOND)
        self._messages = _Allowance(2 * _MESSAGES_PER_SECOND, _MESSAGES_PER_SECOND)
        self._lines_cut, self._tail, self._displays_cut = 0, "", 0
        self._positions = itertools.count()
        self._places: dict[int, int] = {}  # A worker that has cleared keeps its place in the cell.
        self._clearing: set[int] = set()  # Sources that are to be cleared at their next output.
        self._unsent: dict[str, str] = {}  # Text, by stream.
        self._updates: dict[object, tuple[Content, float]] = {}  # With their cost, by display id.
        self._needs_redraw = False  # Whether the cell needs a redraw.
        self.forget()

    @property
    def _origin(self) -> Origin:
        return self._cell() or Origin()

    def forget(self) -> None:
        """Drop what was kept for redrawing, once no worker is left that could clear the cell."""
        self._kept: collections.deque[_Output] = collections.deque()
        self._by_id: dict[object, list[_Output]] = {}
        self._cut_ids: set[object] = set()
        self._kept_cost = {"stream": 0.0, "display_data": 0.0}
        self._last_position = -1

    def write(self, source: int, stream: str, text: str) -> None:
        """Queue text, which `flush` sends together with other workers' text."""
        self._clear_if_due(source)
        if host.limits_output:
            text = self._admit(text)
        if text:
            self._keep(source, "stream", {"name": stream, "text": text}, len(text))
            self._unsent[stream] = self._unsent.get(stream, "") + text

    def display(self, source: int, content: Content, size: int) -> None:
        """Show a display of `size` bytes, or count it as cut if there have been too many."""
        self._clear_if_due(source)
        if self._displays.left < 1 and host.limits_output:
            self._displays_cut += 1
            self._cut_ids.add(_display_id(content))
            return
        cost = _display_cost(size)
        self._displays.spend(cost)
        self.unfinished_line = None
        if (name := _display_id(content)) is not None:  # The front end updates the others.
            self._replace(name, content)
            self._updates.pop(name, None)
        if self._places.get(source, self._last_position) < self._last_position:
            self._needs_redraw = True  # It belongs above other output, so it cannot be appended.
        self._keep(source, "display_data", content, cost)
        if not self._needs_redraw or at_prompt():
            self._send_text()
            self._origin.send("display_data", content)

    def update(self, content: Content, size: int) -> None:
        """Queue an update to a display, in place of any earlier one that has not been sent."""
        name = _display_id(content)
        self._replace(name, content)
        self._updates[name] = content, _display_cost(size)
        if name in self._cut_ids:
            self._shed_update(name)

    def _shed_update(self, name: object) -> None:
        """Drop the update of a display that was cleared or cut, if there is a backlog.

        Otherwise it is sent, since another cell may show the same display.
        """
        if len(self._updates) > _BACKLOG and name not in self._by_id:
            self._updates.pop(name, None)

    def draw_bar(self, source: int, content: Content, size: int, *, is_last: bool) -> None:
        """Update a progress bar, or display it anew if it is not in the cell.

        So a bar comes back after a clear, and in each cell that it runs into.
        """
        self._origin.has_bar = True
        if _display_id(content) in self._by_id:
            self.update(content, size)
        elif content["data"] and (is_last or self._displays.left >= 1):
            self.display(source, content, size)

    def clear(self, source: int, *, wait: bool) -> None:
        """Clear one worker's output: now, or with `wait`, at its next output."""
        if self._origin.can_clear:
            self._clearing.add(source)
            if not wait:
                self._clear_if_due(source)

    def flush(self, *, redraw: bool = False, update: bool = False) -> None:
        """Send the queued text and updates, or redraw the cell if it needs that.

        Unless they are asked for, redrawing and updating wait until the message rate has room for
        them.
        """
        if not self._needs_redraw or at_prompt():
            self._send_text()
        elif redraw or self._messages.left > 0:
            self._redraw()
        else:
            return
        while self._updates and (update or self._messages.left > 0):
            oldest = next(iter(self._updates))
            content, cost = self._updates.pop(oldest)
            self._messages.spend(cost)
            self._origin.send("update_display_data", content)

    def finish(self) -> None:
        """Send all that is held back, and say what was cut."""
        self.flush(redraw=True, update=True)
        text = self._end_cut()
        if cut := self._displays_cut:
            text += f"[mpnb: workers displayed too much to show; cut {cut:,} of their outputs]\n"
            self._displays_cut = 0
        if text:
            self._origin.write("stdout", text)

    def _send_text(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for stream, text in unsent.items():
            self._origin.write(stream, text)

    def _keep(self, source: int, kind: str, content: Content, cost: float) -> None:
        """Keep an output for redrawing, and drop the oldest if too much is kept."""
        if not self._origin.can_clear:
            return
        position = self._places.get(source, next(self._positions))
        self._last_position = max(self._last_position, position)
        output = _Output(source, position, kind, content, cost)
        self._kept.append(output)
        self._kept_cost[kind] += cost
        if (name := _display_id(content)) is not None:
            self._by_id.setdefault(name, []).append(output)
        most = 2 * (BURST if kind == "stream" else DISPLAY_BURST)
        while self._kept_cost[kind] > most and len(self._kept) > 1:
            self._drop(self._kept.popleft())

    def _drop(self, output: _Output) -> None:
        self._kept_cost[output.kind] -= output.cost
        if (name := _display_id(output.content)) is not None:
            self._by_id[name] = [other for other in self._by_id[name] if other is not output]
            if not self._by_id[name]:
                del self._by_id[name]

    def _replace(self, name: object, content: Content) -> None:
        for output in self._by_id.get(name, ()):
            output.content = content

    def _clear_if_due(self, source: int) -> None:
        if source not in self._clearing:
            return
        self._clearing.discard(source)
        own = [output for output in self._kept if output.source == source]
        self._kept = collections.deque(o for o in self._kept if o.source != source)
        self._places.setdefault(source, own[0].position if own else next(self._positions))
        for output in own:  # What is gone is no part of a flood.
            self._drop(output)
            self._shed_update(_display_id(output.content))
            allowance = self._characters if output.kind == "stream" else self._displays
            allowance.spend(-output.cost)
        self.unfinished_line, self._needs_redraw = None, True

    def _redraw(self) -> None:
        """Clear the cell, and send all that is kept again, in order."""
        self._unsent, self._needs_redraw = {}, False
        self._updates = {k: v for k, v in self._updates.items() if k not in self._by_id}
        pinned = list(self._origin.pinned.values())
        self._origin.send("clear_output", {"wait": bool(self._kept or pinned)})
        for content in pinned:
            self._origin.send("display_data", content)
        in_order = sorted(self._kept, key=lambda output: output.position)
        for stream, run in itertools.groupby(in_order, lambda output: output.content.get("name")):
            if stream is None:
                for output in run:
                    self._messages.spend(output.cost)
                    self._origin.send("display_data", output.content)
            else:
                text = _joined(list(run))
                self._messages.spend(1 + len(text) / _TEXT_PER_MESSAGE)
                self._origin.write(stream, text)
        self._messages.spend(1)

    def _admit(self, text: str) -> str:
        """Return as much of `text` as the allowance has room for, and keep the end of the rest."""
        left = self._characters.left
        if self._tail and left - len(text) > 2 * PER_SECOND:  # The flood has died down.
            text = self._end_cut() + text
        room = 0 if self._tail else max(0, int(left))
        if len(text) > room:
            room = text.rfind("\n", 0, room) + 1 or room
            self._lines_cut += text.count("\n", room)
            self._tail = (self._tail + text[max(room, len(text) - _TAIL) :])[-_TAIL:]
        self._characters.spend(min(len(text), room))
        return text[:room]

    def _end_cut(self) -> str:
        """End a cut. Returns the notice of it, if anything was lost, and the text's last lines."""
        if not (tail := self._tail):
            return ""
        if len(tail) >= _TAIL:  # Its first line is likely to have lost its start.
            tail = tail.partition("\n")[2] or tail
        cut = self._lines_cut - tail.count("\n")
        self._lines_cut, self._tail = 0, ""
        if cut <= 0 and len(tail) < _TAIL:
            return tail
        amount = f"{cut:,} lines" if cut > 0 else "part of a long line"
        return f"\n[mpnb: workers printed too much to show; cut {amount} here]\n{tail}"


def _joined(outputs: list[_Output]) -> str:
    """Join pieces of text, so that one worker's does not run on from another's."""
    pieces = [outputs[0].content["text"]]
    for before, output in itertools.pairwise(outputs):
        text = output.content["text"]
        runs_on = before.source != output.source and "\n" not in (pieces[-1][-1], text[0])
        pieces.append("\n" + text if runs_on else text)
    return "".join(pieces)


# Each says whether a prompt is open, which a clear would take away. `prompts` adds one as it is
# imported, since it imports this module.
prompt_checks: list[Callable[[], bool]] = []


def at_prompt() -> bool:
    return any(is_open() for is_open in prompt_checks)
