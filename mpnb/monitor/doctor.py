"""Writes a report on the environment, to paste into a bug report."""

from __future__ import annotations

import glob
import importlib.metadata
import multiprocessing
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator

import mpnb
from mpnb.base import log
from mpnb.base.errors import one_line, size_text
from mpnb.base.start_methods import start_method
from mpnb.monitor import gauges
from mpnb.system import machine
from mpnb.system.janitor import python_command

_PACKAGES = ("ipython", "ipykernel", "jupyterlab", "ipywidgets", "cloudpickle", "numpy", "torch")
# No other variable's value is ever shown: it could be a secret.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS",
    "KMP_DUPLICATE_LIB_OK", "PYTHONHASHSEED",
)  # fmt: skip
_ROUND_TRIP_SECONDS = 120

Line = tuple[str, str]  # A label and its text.


def _versions() -> Iterator[Line]:
    yield "mpnb", mpnb.__version__
    yield (
        "python",
        f"{platform.python_version()} on {platform.platform()} ({machine.platform_kind()})",
    )
    for name in _PACKAGES:
        try:
            distribution = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            yield name, "not installed"
            continue
        source = ""
        if name == "torch":
            conda = glob.glob(
                os.path.join(glob.escape(sys.prefix), "conda-meta", "pytorch-[0-9]*.json")
            )
            installer = (distribution.read_text("INSTALLER") or "").strip()
            source = f", from {installer or ('conda' if conda else 'an unknown installer')}"
            if conda and installer == "pip":
                source += "; conda has installed a torch here too"
        yield name, distribution.version + source


def _limits() -> Iterator[Line]:
    yield "start method", start_method()
    yield "cores", f"{machine.cores()} usable, of {os.cpu_count()}"
    yield (
        "memory limit",
        f"{size_text(machine.memory_limit())}, {size_text(machine.memory_available())} available",
    )
    if usage := machine.shared_memory():
        total, free = usage
        text = f"{size_text(total)}, {size_text(free)} free"
        if total < 1 << 29:
            text += "; small for tensors in shared memory (for Docker, --shm-size=2g)"
        yield "shared memory", text
    else:
        yield "shared memory", "no separate limit"
    if sys.platform == "win32":
        yield "open-file limit", "none that matters"
    else:
        import resource

        yield (
            "open-file limit",
            "{} (hard limit {})".format(*resource.getrlimit(resource.RLIMIT_NOFILE)),
        )
    fixed = not sys.flags.hash_randomization or os.environ.get("PYTHONHASHSEED", "").isdigit()
    differ = (
        "workers agree with each other, but not with the kernel; "
        "set PYTHONHASHSEED before it starts"
    )
    yield "string hashes", "the same in the kernel and its workers" if fixed else differ
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)


def _openmp() -> str:
    import threadpoolctl

    runtimes = sorted(
        {
            pool["filepath"]
            for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "openmp"
        }
    )
    names = ", ".join(map(os.path.basename, runtimes))
    if len(runtimes) > 1:
        return f"{len(runtimes)} are loaded, which can crash or hang workers: {names}"
    return names or "none loaded"


def _devices() -> str:
    found = []
    with log.ignoring(Exception, doing="asking about GPUs"):
        for device in gauges.gpus():
            library = gauges.nvml()
            total = library.nvmlDeviceGetMemoryInfo(device).total
            found.append(f"{library.nvmlDeviceGetName(device)} ({size_text(total)})")
    if machine.platform_kind() == "macos" and platform.machine() == "arm64":
        found.append("Apple GPU (mps)")
    return ", ".join(found) or "no GPU found (NVIDIA ones are found through nvidia-ml-py)"


def _round_trip() -> tuple[bool, str]:
    """Run a closure in a pool of one. Returns whether that worked, and a line about it."""
    began, word = time.perf_counter(), "echo"
    try:
        with multiprocessing.get_context(start_method()).Pool(1) as pool:
            answer, pid = pool.apply_async(lambda: (word, os.getpid())).get(_ROUND_TRIP_SECONDS)
    except Exception as error:
        return False, f"failed: {one_line(error)}"
    where = "in the kernel, as single process is on" if pid == os.getpid() else f"to worker {pid}"
    if answer != word:
        return False, f"failed: the answer was {answer!r}"
    return True, f"ok, {where}, in {time.perf_counter() - began:.2f} s"


def report() -> tuple[bool, str]:
    """Return whether a worker answered, and the report's text."""
    works, outcome = _round_trip()
    lines = [
        *_versions(),
        *_limits(),
        ("OpenMP runtimes", _openmp()),
        ("devices", _devices()),
        ("round trip", outcome),
    ]
    return works, "\n".join(f"{label:<21} {text}" for label, text in lines)


def show_self_test() -> bool:
    """Run the self-test in a new process, printing its lines. Returns whether it passed."""
    with subprocess.Popen(
        python_command("mpnb.cli.self_test"),
        env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
    return process.returncode == 0
