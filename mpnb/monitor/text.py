"""The snapshot as plain text."""

from __future__ import annotations

import re

from mpnb.base.errors import message, size_text
from mpnb.monitor import schema

_MAX_ENDED, _MAX_TENSORS = 16, 20
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def _table(heads: str, rows: list[list[object]]) -> str:
    cells = [
        heads.split(),
        *([_CONTROL.sub("?", "" if c is None else str(c)) for c in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _workers(workers: list[schema.Worker]) -> str:
    if not workers:
        return "No workers yet."
    ended = [w for w in workers if w["exit_code"] is not None]
    hidden = {id(w) for w in ended[:-_MAX_ENDED]}
    rows = []
    for w in workers:
        alive = w["exit_code"] is None
        memory = size_text(w["memory_bytes"]) if alive else ""
        if w["gpu_memory_bytes"]:
            memory += f" + {size_text(w['gpu_memory_bytes'])} GPU"
        state = w["state"] + (f" ({w['exit_code']})" if w["exit_code"] else "")
        task = (w["task"] or "") + (f", sample {w['sample']}" if w["sample"] else "")
        cpu = f"{w['cpu_percent']:.0f}%" if alive else ""
        if id(w) not in hidden:
            rows.append(
                [w["group"], w["pid"], w["cell"], state, task, w["tasks_done"], cpu, memory]
            )
    note = f"\n…and {len(hidden)} that ended earlier" if hidden else ""
    return _table("Group PID Cell State Task Done CPU Memory", rows) + note


def _tensors(tensors: list[schema.Tensor]) -> str:
    rows = []
    for t in sorted(tensors, key=lambda t: -t["bytes"])[:_MAX_TENSORS]:
        via = ["host"] if t["transport"] == "host_copy" else []
        route = " -> ".join([t["source_device"], *via, t["target_device"]])
        way = t["direction"].replace("_", " ")
        rows.append(
            [
                t["path"],
                t["shape"],
                t["dtype"],
                size_text(t["bytes"]),
                t["count"],
                way,
                route,
                t["transport"],
            ]
        )
    note = f"\n…and {len(tensors) - len(rows)} smaller" if len(tensors) > len(rows) else ""
    return _table("Tensor Shape Type Size Times Direction Devices Transport", rows) + note


def render_text(snapshot: schema.Snapshot) -> str:
    switch = "on" if snapshot["single_process"] else "off"
    parts = [
        (
            f"mpnb {snapshot['version']}, start method {snapshot['start_method']}, "
            f"single process {switch}"
        ),
        *snapshot["left_running"],
        _workers(snapshot["workers"]),
    ]
    if snapshot["tensors"]:
        parts.append(_tensors(snapshot["tensors"]))
    parts += [
        message(f"{f['code']}: {f['message']}", to_fix_it=f["fix"]) for f in snapshot["findings"]
    ]
    if helpers := [f"{h['role']} ({size_text(h['memory_bytes'])})" for h in snapshot["helpers"]]:
        parts.append(f"Helper processes: {', '.join(helpers)}")
    return "\n\n".join(parts)
