"""The position of the switch, and what could not be handed over when it was thrown."""

from __future__ import annotations

import os
import sys

from mpnb.base import journal

SHARES = "its work reaches a process lock, queue or shared value, which an ended worker might hold"

_on = False
left_running: dict[str, str] = {}


def is_on() -> bool:
    return _on


def set_on(on: bool) -> bool:
    """Returns whether that is a change."""
    global _on
    changed, _on = _on != on, on
    if changed:
        left_running.clear()
    return changed


def leave_running(title: str, reason: str) -> None:
    if title not in left_running:
        left_running[title] = text = f"{title} was left running: {reason}."
        journal.say(f"{text} To end it, use %mpnb stop.")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: set_on(False))
