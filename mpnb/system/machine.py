"""Measures what this machine, or the container on it, lets us use, and what processes are using."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

from mpnb.base import log
from mpnb.system import transient

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
SHARED_MEMORY = "/dev/shm"


@functools.cache
def _cgroup_paths(root: Path, own_cgroup: Path, names: tuple[str, ...]) -> list[Path]:
    """Find these files in our cgroup and its ancestors, nearest first, under v1 or v2."""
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
    """Read the files of these names that apply to this process, nearest cgroup first."""
    try:
        return [path.read_text() for path in _cgroup_paths(CGROUPS, OWN_CGROUP, names)]
    except OSError:
        return []


@functools.cache
def _cpu_quota() -> float:
    """Return how many cores' worth of time the cgroups allow, or infinity."""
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


def _commit_available() -> float:
    """Return how many more bytes Windows will promise. Elsewhere there is no limit.

    Windows refuses to promise more than its memory and paging file hold, used or not.
    """
    if sys.platform != "win32":
        return math.inf
    status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX, which begins with its size.
    ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
    return int(status[4])


class Footprint(NamedTuple):
    """The bytes that a process takes. Only Windows counts those that are `committed`."""

    resident: float = 0
    committed: float = 0  # torch's CUDA libraries commit gigabytes that they never touch.


def footprint(pid: int) -> Footprint:
    import psutil

    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return Footprint()
    return Footprint(memory.rss, getattr(memory, "pagefile", 0))


class OwnMemory(NamedTuple):
    resident: int
    shared: int  # The part of that which is pages of files, where the system tells.
    peak: int


def own_memory() -> OwnMemory:
    import psutil

    memory: Any = psutil.Process().memory_info()
    if sys.platform == "win32":
        return OwnMemory(memory.rss, 0, memory.peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return OwnMemory(memory.rss, getattr(memory, "shared", 0), peak)


def has_room_for(cost: Footprint, count: int = 1) -> bool:
    """Whether `count` times `cost` leaves the user a gigabyte, or a quarter of a small machine."""
    reserve = min(1 << 30, memory_limit() // 4)
    available = memory_available(), _commit_available()
    return all(free - count * need >= reserve for free, need in zip(available, cost, strict=True))


def descriptors_left() -> float:
    """Count the descriptors that can still be opened. Under a high limit, return infinity."""
    if sys.platform == "win32":
        return math.inf
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return hard - len(os.listdir("/dev/fd")) if 0 < hard < 2048 else math.inf


def handle_count() -> int:
    """Count this process's handles, on Windows. Elsewhere, return 0."""
    if sys.platform != "win32":
        return 0
    import psutil

    return psutil.Process().num_handles()


def loaded_libraries() -> list[str]:
    """List the paths of this process's shared libraries and bundles, on macOS."""
    system = ctypes.CDLL(None)
    if not hasattr(system, "_dyld_image_count"):
        return []
    system._dyld_get_image_name.restype = ctypes.c_char_p
    names = map(system._dyld_get_image_name, range(system._dyld_image_count()))
    return [os.fsdecode(name) for name in names if name]


def exists(pid: int) -> bool:
    """Whether a process with this pid exists, and is not a zombie."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def is_stopped(pid: int) -> bool:
    """Whether a process has been stopped, by SIGSTOP or by a debugger."""
    if sys.platform == "linux":  # Asked twice for each worker, and psutil takes five times as long.
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb", 0) as file:
            return file.read(200).rpartition(b") ")[2][:1] in (b"T", b"t")
    import psutil

    with contextlib.suppress(psutil.Error):
        stopped = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
        return sys.platform != "win32" and psutil.Process(pid).status() in stopped
    return False


def umask() -> int | None:
    """Read the umask without changing it, or return None.

    `os.umask` reads it only by setting it, which would affect a file that another thread is making.
    """
    if sys.platform == "win32":
        return None
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status", "rb", 0) as file:
        return int(file.read(200).split(b"\nUmask:")[1].split()[0], 8)
    with log.ignoring(OSError, doing="reading the umask"):
        probe = Path(transient.new_path())
        os.mkdir(probe)
        try:
            return ~probe.stat().st_mode & 0o777
        finally:
            probe.rmdir()
    return None


def out_of_memory_kills() -> int:
    """How many processes Linux has killed for memory, in our cgroup or else on the machine."""
    texts = _cgroup_files("memory.events", "memory.oom_control")[:1]
    with contextlib.suppress(OSError):
        texts = texts or [Path("/proc/vmstat").read_text()]
    count = re.search(r"(?m)^oom_kill (\d+)", "".join(texts))
    return int(count[1]) if count else 0


def shared_memory() -> tuple[int, int] | None:
    """Return the total and free bytes of /dev/shm, where there is one."""
    try:
        usage = shutil.disk_usage(SHARED_MEMORY)
    except OSError:
        return None
    return usage.total, usage.free


@functools.cache
def platform_kind() -> str:
    """Name the platform: windows, macos, wsl, jetson or linux."""
    if sys.platform != "linux":
        return {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
    release = platform.release().lower()
    if "microsoft" in release:
        return "wsl"
    return "jetson" if "tegra" in release or os.path.exists("/etc/nv_tegra_release") else "linux"


def private_memory(pid: int) -> int:
    """Return the bytes that a process alone holds, without shared pages. Zero if it has gone."""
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
