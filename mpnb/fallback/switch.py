"""Records whether single-process mode is on, and what work it could not take over."""

from __future__ import annotations

import os
import sys

from mpnb.base import journal

SHARES = "its work reaches a process lock, queue or shared value, which an ended worker might hold"

_on = False  # A forked child starts with it off.
# The message for each group of workers that was left running, by title. A change of mode clears it.
left_running: dict[str, str] = {}


def is_on() -> bool:
    return _on


def set_on(on: bool) -> bool:
    """Set the switch, and return whether that is a change."""
    global _on
    changed = _on != on
    _on = on
    if changed:
        left_running.clear()
    return changed


def leave_running(title: str, reason: str) -> None:
    """Tell the user, once, that these workers' work could not be moved to the kernel."""
    if title not in left_running:
        left_running[title] = text = f"{title} was left running: {reason}."
        journal.say(f"{text} To end it, use %mpnb stop.")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: set_on(False))
