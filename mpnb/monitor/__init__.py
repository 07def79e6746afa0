"""One snapshot of the workers, and the things that can be done to all of them."""

from __future__ import annotations

from mpnb.monitor.actions import stacks, stop
from mpnb.monitor.snapshot import states, status
from mpnb.monitor.text import render_text

__all__ = ["render_text", "stacks", "states", "status", "stop"]
