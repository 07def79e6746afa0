"""One snapshot of the workers, and the things that can be done to all of them.

schema, snapshot, text   its shape, its making, and its table
job_rows                 the part of it that says how far each job is
gauges, watch            readings from the operating system, and the findings that they give
actions, doctor          stacks, stop, and failing one item; the report on the environment
"""

from __future__ import annotations

from mpnb.monitor.actions import fail_item, stacks, stop
from mpnb.monitor.snapshot import jobs, states, status
from mpnb.monitor.text import render_text

__all__ = ["fail_item", "jobs", "render_text", "stacks", "states", "status", "stop"]
