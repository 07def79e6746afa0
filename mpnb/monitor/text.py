"""Renders the snapshot as plain text."""

from __future__ import annotations

import math
import re
import textwrap
import time

from mpnb.base.errors import message, size_text
from mpnb.monitor import schema

_MAX_FINISHED, _MAX_ENDED, _MAX_TENSORS = 5, 16, 20
_BAR = 10  # The width of a progress bar, in characters.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def _printable(text: str) -> str:
    return _CONTROL.sub("?", text)


def _table(heads: str, rows: list[list[object]]) -> str:
    """Lay rows out in columns. `heads` has one word for each column."""
    cells = [heads.split()]
    for row in rows:
        cells.append(["" if value is None else _printable(str(value)) for value in row])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _rate(per_second: float) -> str:
    if per_second < 1 / 120:
        number, unit = per_second * 3600, "h"
    elif per_second < 0.5:
        number, unit = per_second * 60, "min"
    else:
        number, unit = per_second, "s"
    return f"{number:.1f}/{unit}" if number < 10 else f"{number:,.0f}/{unit}"


def _bar(job: schema.Job) -> str:
    """Draw a job's progress, with `#` for what is done and `x` for what failed."""
    if not (total := job["total"]):
        return ""
    failed = min(_BAR, math.ceil(_BAR * job["failed"] / total))
    done = max(0, min(_BAR, _BAR * (job["done"] + job["failed"]) // total) - failed)
    return f"[{'#' * done + 'x' * failed:.<{_BAR}}]"


def _job(job: schema.Job, now: float) -> list[object]:
    state = job["state"] + (" in the kernel" if job["in_kernel"] else "")
    done = f"{job['done']:,}" + ("" if job["total"] is None else f"/{job['total']:,}")
    if job["restored"]:
        done += f" ({job['restored']:,} restored)"
    if job["state"] != "running":
        timing = f"took {duration((job['ended'] or now) - job['started'])}"
    else:
        timing = "" if job["eta_seconds"] is None else f"{duration(job['eta_seconds'])} left"
    if job["kind"] == "background":  # It has no items to count.
        timing = timing or f"for {duration(now - job['started'])}"
        return [job["function"], job["cell"], state, None, None, None, None, timing]
    rate = _rate(job["rate"]) if job["rate"] else ""
    return [job["function"], job["cell"], state, _bar(job), done, job["failed"], rate, timing]


def progress_line(job: schema.Job, now: float) -> str:
    """Describe one job in a line, such as `fit [####......] 4 / 10, 1 failed, 12 s left`."""
    total = "" if job["total"] is None else f" / {job['total']:,}"
    parts = [f"{job['done']:,}{total}"]
    if job["restored"]:
        parts.append(f"{job['restored']:,} restored")
    if job["failed"]:
        parts.append(f"{job['failed']:,} failed")
    if job["state"] != "running":
        took = duration((job["ended"] or now) - job["started"])
        parts.append(f"{'stopped after' if job['state'] == 'stopped' else 'took'} {took}")
    elif job["eta_seconds"] is not None:
        seconds = max(1, round(job["eta_seconds"]))
        parts.append(f"{f'{seconds} s' if seconds < 100 else duration(seconds)} left")
    return _printable(" ".join(filter(None, [job["function"], _bar(job), ", ".join(parts)])))


def _waiting(job: schema.Job) -> str:
    """Say how long a loop waited for its loader, and list the slowest samples."""
    text = f"{job['function']}: {job['waiting_share']:.0%} of the loop was spent waiting for data."
    slowest = [f"{1000 * s['seconds']:>8,.0f} ms  {s['sample']}" for s in job["slowest"]]
    lines = [f"{text} Slowest:" if slowest else text, *slowest]
    return "\n".join(map(_printable, lines))


def _jobs(jobs: list[schema.Job], now: float) -> str:
    finished = [job for job in reversed(jobs) if job["state"] != "running"]
    shown = [job for job in jobs if job["state"] == "running"] + finished[:_MAX_FINISHED]
    lines = [_table("Job Cell State Progress Done Failed Rate Time", [_job(j, now) for j in shown])]
    if len(jobs) > len(shown):
        lines.append(f"…and {len(jobs) - len(shown)} that finished earlier")
    measured = [job for job in jobs if job in shown and job["waiting_share"] is not None]
    latest = {job["function"]: job for job in measured}
    return "\n".join([*lines, *map(_waiting, latest.values())])


def _workers(workers: list[schema.Worker]) -> str:
    ended = [w for w in workers if w["exit_code"] is not None]
    hidden = {id(w) for w in ended[:-_MAX_ENDED]}
    rows: list[list[object]] = []
    for w in workers:
        alive = w["exit_code"] is None
        memory = size_text(w["memory_bytes"]) if alive else ""
        if w["gpu_memory_bytes"]:
            memory += f" + {size_text(w['gpu_memory_bytes'])} GPU"
        state = ": ".join(filter(None, [w["state"], w["ending"]]))
        if w["at_breakpoint"]:
            state = "at a breakpoint: run %mpnb debug"
        cpu = f"{w['cpu_percent']:.0f}%" if alive else ""
        if id(w) not in hidden:
            task = w["input"] or w["task"]
            process = f"{w['pid']} on {w['host']}" if w["host"] else w["pid"]
            rows.append([w["group"], process, w["cell"], state, task, cpu, memory])
    note = f"\n…and {len(hidden)} that ended earlier" if hidden else ""
    return _table("Group PID Cell State Task CPU Memory", rows) + note


def _tensor(t: schema.Tensor) -> list[object]:
    via = ["host"] if t["transport"] == "host_copy" else []
    route = " -> ".join([t["source_device"], *via, t["target_device"]])
    size, way = size_text(t["bytes"]), t["direction"].replace("_", " ")
    return [t["path"], t["shape"], t["dtype"], size, t["count"], way, route, t["transport"]]


def _tensors(tensors: list[schema.Tensor], cut: list[schema.CutTensors]) -> str:
    """Lay out the tensors that crossed, those on devices and the largest first."""

    def is_on_host(t: schema.Tensor) -> bool:
        return t["source_device"] == t["target_device"] == "cpu"

    # Every owner gets a row before any gets another.
    owners: dict[str, list[schema.Tensor]] = {}
    for t in sorted(tensors, key=lambda t: (is_on_host(t), -t["bytes"])):
        owners.setdefault(t["owner"], []).append(t)
    each = max(1, _MAX_TENSORS // len(owners)) if len(tensors) > _MAX_TENSORS else _MAX_TENSORS
    rows: list[list[object]] = []
    notes = []
    for owner, owned in list(owners.items())[:_MAX_TENSORS]:
        rows += map(_tensor, owned[:each])
        if rest := owned[each:]:
            notes.append((owner, rest))
    if rest := [t for owned in list(owners.values())[_MAX_TENSORS:] for t in owned]:
        notes.append(("other owners", rest))
    lines = [
        f"…and {len(rest):,} more of {owner} ({size_text(sum(t['bytes'] for t in rest))})"
        for owner, rest in notes
    ]
    if cut:
        count, size = sum(c["count"] for c in cut), size_text(sum(c["bytes"] for c in cut))
        names = textwrap.shorten(", ".join(dict.fromkeys(c["owner"] for c in cut)), 60)
        lines.append(f"…and {count:,} more sent ({size}) that are no longer listed, of {names}")
    table = _table("Tensor Shape Type Size Times Direction Devices Transport", rows)
    return "\n".join([table, *map(_printable, lines)])


def render_text(snapshot: schema.Snapshot) -> str:
    switch = "on" if snapshot["single_process"] else "off"
    taken = time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(snapshot["time"]))
    parts = [
        (
            f"mpnb {snapshot['version']}, start method {snapshot['start_method']}, "
            f"single process {switch}\nSnapshot taken {taken}"
        ),
        *snapshot["left_running"],
    ]
    if snapshot["jobs"]:
        parts.append(_jobs(snapshot["jobs"], snapshot["time"]))
    parts.append(_workers(snapshot["workers"]) if snapshot["workers"] else "No workers yet.")
    if snapshot["tensors"]:
        parts.append(_tensors(snapshot["tensors"], snapshot["tensors_cut"]))
    findings = snapshot["findings"]
    parts += [
        message(f"{f['code']}: {f['message']}", to_fix_it=f["fix"]) for f in findings if f["active"]
    ]
    if past := dict.fromkeys(f["code"] for f in findings if not f["active"]):
        parts.append(f"Findings that are no longer active: {', '.join(past)}")
    if helpers := [f"{h['role']} ({size_text(h['memory_bytes'])})" for h in snapshot["helpers"]]:
        parts.append(f"Helper processes: {', '.join(helpers)}")
    return "\n\n".join(parts)
