"""Makes each job's row in the snapshot: its counts, and what its workers are doing right now."""

from __future__ import annotations

import time

from mpnb.monitor import schema, time_left
from mpnb.monitor.gauges import gauge
from mpnb.pools.in_kernel.progress import Progress, listed
from mpnb.workers.in_kernel.worker import Running, living

_FINISHED_WITH_STRIPS = 5  # Older finished jobs are listed without their strips.
_STRIPS = 16  # The latest of a job's that are shown. A living worker always has its strip.

_Now = list[tuple[int | None, Running]]  # With its worker's id, or None in the kernel.


def _running(job: Progress) -> _Now:
    """List the items of a job that are running now."""
    sources = [(w.id, w.running) for w in list(living.values()) if w.job == job.id]
    here = [(None, running) for running in job.running_here.copy()]
    readings = [(key, running()) for key, running in [*sources, *here]]
    return [(key, now) for key, now in readings if now and now.since]


def _strips(job: Progress, now: _Now) -> list[schema.Strip]:
    """Make a job's timelines: each worker's finished items, and then its running one."""
    strips, alive = job.strips.copy(), {worker.id for worker in list(living.values())}
    recent = list(strips)[-_STRIPS:]
    rows: list[schema.Strip] = []
    for key, strip in strips.items():
        if key in alive or key in recent:
            spans = [
                schema.Span(start=s.start, end=s.end, count=s.items, failed=s.failed, input=s.input)
                for s in strip.spans.copy()
            ]
            spans += [
                schema.Span(
                    start=running.since, end=None, count=1, failed=False, input=running.input
                )
                for whose, running in now
                if whose == key
            ]
            rows.append({"worker": key, "name": strip.name, "spans": spans})
    return sorted(rows, key=lambda row: (row["worker"] is None, row["worker"]))


def _is_held_up(job: Progress) -> bool:
    """Whether one of the job's workers has stalled, or is at a breakpoint."""
    workers = [worker for worker in list(living.values()) if worker.job == job.id]
    return any(worker.slot.paused or gauge(worker).is_stalled for worker in workers)


def describe_one(job: Progress, *, with_strips: bool = False) -> schema.Job:
    if job.is_running and job.is_abandoned():
        job.close()
    is_running, total = job.is_running, job.known_total
    done, failed, seconds = job.done, job.failed, job.seconds
    now = _running(job) if is_running else []
    if done == job.done:  # Or those quick items may just have been counted.
        done += sum(running.quick for _, running in now)
    # A running job's rate is that of whoever works on it now.
    items_before, seconds_before = job.before_hand_over if is_running else (0, 0.0)
    items, seconds = done - job.restored + failed - items_before, seconds - seconds_before
    rate = items / seconds if items > 0 and seconds > 0 else None
    eta = None
    if is_running and rate and total is not None and not _is_held_up(job):
        ages = [time.time() - running.since for _, running in now]
        eta = time_left.estimate(job, max(0, total - done - failed - job.dropped), ages, rate)
    return {
        "id": job.id,
        "kind": job.kind,
        "group": job.group,
        "cell": job.cell,
        "function": job.function,
        "unit": job.unit,
        "state": "running" if is_running else "done" if done == total else job.outcome,
        "in_kernel": job.in_kernel,
        "done": done,
        "restored": job.restored,
        "failed": failed,
        "total": total,
        "rate": rate,
        "eta_seconds": eta,
        "waiting_share": job.waiting_share,
        "started": job.started,
        "ended": None if is_running else job.ended,
        "strips": _strips(job, now) if with_strips else [],
        "slowest": [{"sample": sample, "seconds": seconds} for seconds, sample in job.slowest],
    }


def describe(*, with_strips: bool = False) -> list[schema.Job]:
    """Return a row for each listed job, oldest first."""
    jobs = sorted(listed.copy().values(), key=lambda job: job.id)
    recent = [job for job in jobs if not job.is_running][-_FINISHED_WITH_STRIPS:]
    return [
        describe_one(job, with_strips=with_strips and (job.is_running or job in recent))
        for job in jobs
    ]
