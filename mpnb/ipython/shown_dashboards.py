"""Displays dashboards in cells, and keeps the tables that are saved with them up to date.

A dashboard often stands above the work, so the table of the moment when it was shown is empty.
"""

from __future__ import annotations

import collections
import os
from typing import TYPE_CHECKING, NamedTuple

from mpnb import monitor
from mpnb.base.host import Origin, host

if TYPE_CHECKING:
    from mpnb.ui.widget import Dashboard


class _Shown(NamedTuple):
    widget: Dashboard
    origin: Origin
    display_id: str

    def content(self) -> dict[str, object]:
        data, metadata = self.widget.as_display()
        content = {"data": data, "metadata": metadata, "transient": {"display_id": self.display_id}}
        self.origin.pinned[self.display_id] = content
        return content


_shown: collections.deque[_Shown] = collections.deque(maxlen=4)  # The latest ones.
_saved: list[object] = []  # What the tables say, in brief.


def _summary() -> list[object]:
    """Return what must change before the tables are worth saving again."""
    jobs = [(job["id"], job["state"], job["done"]) for job in monitor.jobs()]
    return [jobs, monitor.states()]


def show() -> None:
    """Display a new dashboard in the running cell."""
    from mpnb.ui.widget import Dashboard

    shown = _Shown(Dashboard(), host.origin, os.urandom(16).hex())
    host.origin.has_dashboard = True
    host.origin.send("display_data", shown.content())
    _shown.append(shown)
    _saved[:] = _summary()


def save_state() -> None:
    """As a cell ends, update the dashboards' outputs if jobs or workers have changed."""
    if _shown and (summary := _summary()) != _saved:
        _saved[:] = summary
        for shown in _shown:
            if shown.origin.can_clear:
                shown.origin.send("update_display_data", shown.content())


forget = _shown.clear
