"""Passes a background cell's output to its cell, and keeps it in case that cell cannot show it.

Jupyter files output under the request that began the cell. A page that has been reloaded has
forgotten that request, and a runner such as nbconvert stops listening once the cell has returned.
"""

from __future__ import annotations

import collections
import os
import threading
from typing import Any

from mpnb.base import journal
from mpnb.base.host import Origin, host

Content = dict[str, Any]

_MOST_KEPT = 20 << 20  # Characters. Beyond this, the oldest output is dropped.
_MOST_MESSAGES = 2000


def _size(content: Content) -> int:
    parts = content.get("data", content).values()
    return sum(len(part) for part in parts if isinstance(part, str))


def _display_id(content: Content) -> object:
    return content.get("transient", {}).get("display_id")


class KeptOutput(Origin):
    """The place for one background cell's output. It is shown at `target`, which can change."""

    def __init__(self, target: Origin) -> None:
        super().__init__()
        self.cell, self.target = target.cell, target
        self._lock = threading.RLock()
        self._kept: collections.deque[tuple[str, Content]] = collections.deque()
        self._size, self._has_dropped = 0, False
        self._status_id, self._has_status = os.urandom(16).hex(), False

    @property
    def can_clear(self) -> bool:
        return self.target.can_clear

    def show_status(self, text: str, *, is_first: bool = False) -> None:
        """Show or update the line that says whether the cell is running.

        A quick cell may end before its first status, which is then not shown.
        """
        with self._lock:
            if not (is_first and self._has_status):
                self._has_status = True
                self._send_status(text)

    def _send_status(self, text: str) -> None:
        if host.front_end != "notebook":  # A batch job's standard output is its own.
            journal.say(text, self.target)
            return
        kind = "update_display_data" if self._status_id in self.pinned else "display_data"
        content = self.pinned[self._status_id] = {
            "data": {"text/plain": text},
            "metadata": {"mpnb": "progress"},
            "transient": {"display_id": self._status_id},
        }
        self.send(kind, content)

    def write(self, stream: str, text: str) -> None:
        with self._lock:
            kind, last = self._kept[-1] if self._kept else ("", {})
            if kind == "stream" and last["name"] == stream and len(last["text"]) < 1 << 16:
                last["text"] += text
                self._size += len(text)
            else:
                self._keep("stream", {"name": stream, "text": text})
            self.target.write(stream, text)

    def send(self, kind: str, content: Content) -> None:
        with self._lock:
            if kind == "clear_output":
                self._kept.clear()
                self._size, self._has_dropped = 0, False
            elif kind == "display_data":
                self._keep(kind, dict(content))
            elif kind == "update_display_data":
                for _, kept in self._kept:
                    if _display_id(kept) == _display_id(content):
                        self._size += _size(content) - _size(kept)
                        kept.update(content)
            self.target.send(kind, content)

    def _keep(self, kind: str, content: Content) -> None:
        self._kept.append((kind, content))
        self._size += _size(content)
        while len(self._kept) > _MOST_MESSAGES or (self._size > _MOST_KEPT and len(self._kept) > 1):
            self._size -= _size(self._kept.popleft()[1])
            self._has_dropped = True

    def move_to(self, target: Origin) -> None:
        """Show the output so far in another cell, and send the rest there too."""
        with self._lock:
            self.target = target
            if self._has_dropped:
                target.write("stdout", "[mpnb: the earliest output of this cell was not kept]\n")
            for kind, content in self._kept:
                if kind == "stream":
                    target.write(content["name"], content["text"])
                else:
                    target.send(kind, dict(content))
