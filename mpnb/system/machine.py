"""What this machine, or the container on it, lets us use."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import shutil
import sys
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
SHARED_MEMORY = "/dev/shm"


@functools.cache
def _cgroup_paths(root: Path, own_cgroup: Path, names: tuple[str, ...]) -> list[Path]:
    """Those of these files that our cgroup and its ancestors have, nearest first, for v1 and v2."""
    paths = []
    with contextlib.suppress(OSError):
        for line in own_cgroup.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            own = Path(place.lstrip("/"))
            paths += [
                root / controllers / up / name for up in [own, *own.parents] for name in names
            ]
    return [path for path in paths if os.access(path, os.R_OK)]


def _cgroup_files(*names: str) -> list[str]:
    try:
        return [path.read_text() for path in _cgroup_paths(CGROUPS, OWN_CGROUP, names)]
    except OSError:
        return []


@functools.cache
def _cpu_quota() -> float:
    pairs = [text.split() for text in _cgroup_files("cpu.max")]
    quotas, periods = _cgroup_files("cpu.cfs_quota_us"), _cgroup_files("cpu.cfs_period_us")
    pairs += [[quota.strip(), period] for quota, period in zip(quotas, periods, strict=False)]
    return min((int(q) / int(p) for q, p in pairs if q.isdigit()), default=float("inf"))


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, round(min(count or 1, _cpu_quota())))


def memory_limit() -> int:
    import psutil

    limits = [text.strip() for text in _cgroup_files("memory.max", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text.isdigit())])


def memory_available() -> int:
    import psutil

    held = [
        int(line.split()[1])
        for text in _cgroup_files("memory.stat")[:1]
        for line in text.splitlines()
        if line.split()[0] in ("anon", "rss", "shmem")
    ]
    return min(psutil.virtual_memory().available, memory_limit() - sum(held))


def out_of_memory_kills() -> int:
    """How many processes Linux has killed for memory, in our cgroup or else on the machine."""
    texts = _cgroup_files("memory.events", "memory.oom_control")[:1]
    with contextlib.suppress(OSError):
        texts = texts or [Path("/proc/vmstat").read_text()]
    count = re.search(r"(?m)^oom_kill (\d+)", "".join(texts))
    return int(count[1]) if count else 0


def shared_memory() -> tuple[int, int] | None:
    """The total and free bytes of /dev/shm, where there is one."""
    try:
        usage = shutil.disk_usage(SHARED_MEMORY)
    except OSError:
        return None
    return usage.total, usage.free


@functools.cache
def platform_kind() -> str:
    """One of windows, macos, wsl, jetson and linux."""
    if sys.platform != "linux":
        return {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
    release = platform.release().lower()
    if "microsoft" in release:
        return "wsl"
    return "jetson" if "tegra" in release or os.path.exists("/etc/nv_tegra_release") else "linux"


def private_memory(pid: int) -> int:
    """What a process alone holds, without the pages that it shares. Zero if it has gone."""
    import psutil

    with contextlib.suppress(OSError, KeyError):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {name: int(size) << 10 for name, size, _ in map(str.split, lines)}
        # Linux also calls a page of shared memory private if no one else has touched it yet.
        return min(sizes["Private_Clean:"] + sizes["Private_Dirty:"], sizes["Pss_Anon:"])
    try:
        process = psutil.Process(pid)
        try:
            return int(process.memory_full_info().uss)
        except (psutil.AccessDenied, OSError):  # macOS, without root.
            return int(process.memory_info().rss)
    except (psutil.Error, OSError):
        return 0
