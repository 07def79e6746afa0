"""Watches the workers from the kernel: one snapshot of them all, and actions on them all.

schema    the snapshot's shape
snapshot  making it
job_rows  the part of it that says how far each job is
text      the snapshot as plain text
gauges    readings of CPU, memory and GPU memory from the operating system
watch     the thread that finds stalls, too many threads and growing memory
actions   stacks, stop, and failing one item
doctor    the report on the environment
"""

from __future__ import annotations

from mpnb.monitor.actions import fail_item, stacks, stop
from mpnb.monitor.snapshot import jobs, states, status
from mpnb.monitor.text import render_text

__all__ = ["fail_item", "jobs", "render_text", "stacks", "states", "status", "stop"]
