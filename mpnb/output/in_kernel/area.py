"""What workers have put in one cell's output. It is bounded, and each worker can clear its own.

A front end can only clear a whole cell, so what the other workers had there is then sent again.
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
_TAIL = 1500
# For what is sent again or updated. Jupyter drops output past 1,000 messages or 1 MB a second.
_MESSAGES_PER_SECOND, _TEXT_PER_MESSAGE = 200, 2000


class _Allowance:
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
    source: int
    position: int
    kind: str
    content: Content
    cost: float  # In characters for text, and in displays otherwise.


def _display_id(content: Content) -> Any:
    return content.get("transient", {}).get("display_id")


class OutputArea:
    """A `source` stands for one worker."""

    def __init__(self, origin: Origin) -> None:
        self._cell = weakref.ref(origin)
        self.unfinished_line: tuple[int, str] | None = None  # Its source and its stream.
        self._characters = _Allowance(BURST, PER_SECOND)
        self._displays = _Allowance(DISPLAY_BURST, DISPLAYS_PER_SECOND)
        self._messages = _Allowance(2 * _MESSAGES_PER_SECOND, _MESSAGES_PER_SECOND)
        self._lines_cut, self._tail, self._displays_cut = 0, "", 0
        self._positions = itertools.count()
        self._places: dict[int, int] = {}  # A worker that has cleared keeps its place in the cell.
        self._clearing: set[int] = set()  # At their next output.
        self._unsent: dict[str, str] = {}
        self._updates: dict[Any, tuple[Content, float]] = {}
        self._is_outdated = False
        self.forget()

    @property
    def _origin(self) -> Origin:
        return self._cell() or Origin()

    def forget(self) -> None:
        """No worker is left that could clear it."""
        self._kept: collections.deque[_Output] = collections.deque()
        self._by_id: dict[Any, list[_Output]] = {}
        self._kept_cost = {"stream": 0.0, "display_data": 0.0}
        self._last_position = -1

    def write(self, source: int, stream: str, text: str) -> None:
        """It is sent by `flush`, together with other workers' text."""
        self._clear_if_due(source)
        if text := self._admit(text) if host.limits_output else text:
            self._keep(source, "stream", {"name": stream, "text": text}, len(text))
            self._unsent[stream] = self._unsent.get(stream, "") + text

    def display(self, source: int, content: Content, size: int) -> None:
        self._clear_if_due(source)
        if self._displays.left < 1 and host.limits_output:
            self._displays_cut += 1
            return
        self._displays.spend(cost := max(1, size / _DISPLAY_BYTES))
        self.unfinished_line = None
        if (name := _display_id(content)) is not None:  # The front end updates the others.
            self._replace(name, content)
            self._updates.pop(name, None)
        self._is_outdated |= self._places.get(source, self._last_position) < self._last_position
        self._keep(source, "display_data", content, cost)
        if not self._is_outdated or at_prompt():
            self._send_text()
            self._origin.send("display_data", content)

    def update(self, content: Content, size: int) -> None:
        """Only the latest for each display is worth sending."""
        self._replace(name := _display_id(content), content)
        self._updates[name] = content, max(1, size / _DISPLAY_BYTES)

    def draw_bar(self, source: int, content: Content, size: int, *, is_last: bool) -> None:
        """A bar comes back after a clear, and in each cell that it runs into."""
        if _display_id(content) in self._by_id:
            self.update(content, size)
        elif content["data"] and (is_last or self._displays.left >= 1):
            self.display(source, content, size)

    def clear(self, source: int, *, wait: bool) -> None:
        if self._origin.can_clear:
            self._clearing.add(source)
            if not wait:
                self._clear_if_due(source)

    def flush(self, *, redraw: bool = False, update: bool = False) -> None:
        """Unless they are asked for, redrawing and updating wait until there is room for them."""
        if not self._is_outdated or at_prompt():
            self._send_text()
        elif redraw or self._messages.left > 0:
            self._redraw()
        else:
            return
        while self._updates and (update or self._messages.left > 0):
            content, cost = self._updates.pop(next(iter(self._updates)))
            self._messages.spend(cost)
            self._origin.send("update_display_data", content)

    def finish(self) -> None:
        """Send all that is held back, and own up to what was cut."""
        self.flush(redraw=True, update=True)
        text = self._confess()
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
        if not self._origin.can_clear:
            return
        position = self._places.get(source, next(self._positions))
        self._last_position = max(self._last_position, position)
        self._kept.append(output := _Output(source, position, kind, content, cost))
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

    def _replace(self, name: Any, content: Content) -> None:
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
            (self._characters if output.kind == "stream" else self._displays).spend(-output.cost)
        self.unfinished_line, self._is_outdated = None, True

    def _redraw(self) -> None:
        self._unsent, self._is_outdated = {}, False
        self._updates = {k: v for k, v in self._updates.items() if k not in self._by_id}
        self._origin.send("clear_output", {"wait": bool(self._kept)})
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
        left = self._characters.left
        if self._tail and left - len(text) > 2 * PER_SECOND:
            text = self._confess() + text
        room = 0 if self._tail else max(0, int(left))
        if len(text) > room:
            room = text.rfind("\n", 0, room) + 1 or room
            self._lines_cut += text.count("\n", room)
            self._tail = (self._tail + text[max(room, len(text) - _TAIL) :])[-_TAIL:]
        self._characters.spend(min(len(text), room))
        return text[:room]

    def _confess(self) -> str:
        if not (tail := self._tail):
            return ""
        tail = tail if len(tail) < _TAIL else tail.partition("\n")[2] or tail
        cut = self._lines_cut - tail.count("\n")
        self._lines_cut, self._tail = 0, ""
        if cut <= 0 and len(tail) < _TAIL:
            return tail
        amount = f"{cut:,} lines" if cut > 0 else "part of a long line"
        return f"\n[mpnb: workers printed too much to show; cut {amount} here]\n{tail}"


def _joined(outputs: list[_Output]) -> str:
    """One worker's text does not run on from another's."""
    pieces = [outputs[0].content["text"]]
    for before, output in itertools.pairwise(outputs):
        text = output.content["text"]
        runs_on = before.source != output.source and "\n" not in (pieces[-1][-1], text[0])
        pieces.append("\n" * runs_on + text)
    return "".join(pieces)


# Each says whether a prompt is open, which a clear would take away.
prompt_checks: list[Callable[[], bool]] = []


def at_prompt() -> bool:
    return any(is_open() for is_open in prompt_checks)
