"""Puts a worker's death into words, and keeps the last failure for `%mpnb debug`.

Most of this runs in the kernel. `describe` runs in a worker.
"""

from __future__ import annotations

import linecache
import platform
import re
import signal
from collections.abc import Callable
from typing import NamedTuple

from mpnb.base import journal
from mpnb.base.errors import size_text
from mpnb.base.host import host, is_mpnb_file, place
from mpnb.namespace import identity
from mpnb.output import tracebacks
from mpnb.system import describe_exit, machine
from mpnb.workers import inputs

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\x([89a-f][0-9a-f])|\\u([0-9a-f]{4})")
_PLUMBING = re.compile(r"multiprocess(ing)?[/\\](process|pool|popen_fork|context)\.py$|^<string>$")
_SHARED_MEMORY_ERROR = re.compile(r"shared memory|/torch_\w+|shm", re.IGNORECASE)
_CUDA_AFTER_FORK = re.compile("re-initialize CUDA in forked|CUDA error: initialization error")
_OWN_FILES = "has its own files and packages, and is sent only your Python modules"

FIXES = {
    "worker_crash": "look at the line in the report; %mpnb debug runs it again in the kernel",
    "out_of_memory": "use fewer workers or smaller batches, or give this machine more memory",
    "shared_memory_full": "enlarge /dev/shm (for Docker, --shm-size=2g), or share less at once",
}


class Failure(NamedTuple):
    """Work that raised or crashed, as `%mpnb debug` needs it."""

    description: str
    run_again: Callable[[], object] | None  # None if it cannot be run again alone.
    crashed: bool
    cell: int | None = None  # The cell that gave the work.


last_failure: list[Failure] = []  # Holds the latest failure, if any. Unloading mpnb clears it.


class Crash(NamedTuple):
    """The parts of a crash report, for the dashboard."""

    cause: str
    input: str | None
    line: str | None
    source: str | None
    stack: str
    finding: int | None


def users_frame(stack: str) -> str:
    """Return the innermost frame that is in a cell, or else the innermost of all."""
    frames: list[str] = re.findall(r"(?m)^  \S.*(?:\n    .*)?", stack)
    for frame in reversed(frames):
        if frame.startswith("  cell "):
            return frame
    return frames[-1] if frames else ""


def in_parts(cause: str, text: str | None, stack: str, finding: int | None) -> Crash:
    """Make a `Crash`, with the line and the source of the user's frame in `stack`."""
    line, _, source = users_frame(stack).partition("\n")
    return Crash(cause, text, line.strip() or None, source.strip() or None, stack, finding)


def last_error(traceback: str) -> str:
    """Return the line of a traceback that gives its exception's type and message."""
    found = re.findall(r"(?m)^ .*\n(\S.*)", traceback)
    return str(found[-1] if found else traceback.strip().rpartition("\n")[2])


def _unescape(text: str) -> str:
    """Undo faulthandler's escaping of characters that are not ASCII."""
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2], 16)), text)


def stack_text(dump: str) -> str:
    """Format the working thread's part of a faulthandler dump, with cells and source lines.

    That is the thread that crashed, or else the last one listed. Frames of mpnb and of
    multiprocessing's plumbing are left out.
    """
    latest = re.split(r"Fatal Python error|Windows fatal exception", dump)[-1]
    sections = re.split(r"(?m)^(?=Current thread|Thread|Stack)", latest)
    blocks = [section for section in sections if _FRAME.search(section)]
    if not blocks:
        return ""
    crashed = latest != dump
    block = next((b for b in blocks if crashed and b.startswith("Current")), blocks[-1])
    lines = []
    for filename, number, function in _FRAME.findall(block):
        if filename not in linecache.cache:
            filename = _unescape(filename)
        if is_mpnb_file(filename) and function == "run_process":
            break  # A forked worker has the kernel's frames above this one.
        if not (is_mpnb_file(filename) or _PLUMBING.search(filename)):
            source = linecache.getline(filename, int(number)).strip()
            where = f"  {place(filename, int(number))}, in {_unescape(function)}"
            lines.append(where + (f"\n    {source}" if source else ""))
    return "\n".join(reversed(lines[:30]))


def cause(exit_code: int, dump: str, kills_before: int) -> tuple[str, str]:
    """Return the code of the finding for a worker's death, and its cause in words.

    `kills_before` is how many of the machine's out-of-memory kills are already accounted for.
    """
    words = describe_exit(exit_code)
    # On Windows, a signal raised by C code is only exit code 3.
    if words.startswith("exit code") and (fatal := re.search("Fatal Python error: (.*)", dump)):
        words = f"{fatal[1].strip().lower()} ({words})"
    killed = exit_code == -getattr(signal, "SIGKILL", 9)
    if killed and machine.out_of_memory_kills() > kills_before:
        return (
            "out_of_memory",
            f"killed, out of memory (the limit is {size_text(machine.memory_limit())})",
        )
    if "out of memory" in words:
        return "out_of_memory", words
    usage = machine.shared_memory() if "bus error" in words else None
    # What the worker was filling may have been freed by its death, so a small one is suspect too.
    if usage and (usage[1] < usage[0] / 50 or usage[0] <= 128 << 20):
        return "shared_memory_full", f"{words}, as /dev/shm ({size_text(usage[0])}) is full"
    return "worker_crash", words


def describe(error: BaseException) -> tuple[BaseException, str]:
    """In a worker, return the error to report and its traceback as text.

    Running out of memory or shared memory, and CUDA after a fork, are recorded as findings too.
    """
    text = str(error) if isinstance(error, OSError | RuntimeError) else ""
    if isinstance(error, MemoryError):
        text = "A worker could not get the memory that it asked for."
        journal.finding("out_of_memory", text, FIXES["out_of_memory"], show=False)
    elif "No space left" in text and _SHARED_MEMORY_ERROR.search(text):
        note_shared_memory_full()
    elif identity.forked and _CUDA_AFTER_FORK.search(text):
        text = "A forked worker cannot use CUDA, since the notebook had touched it before the fork."
        journal.finding(
            "fork_after_cuda", text, "run %mpnb method spawn, and start the workers again"
        )
    elif host.on_cluster and isinstance(error, ModuleNotFoundError | FileNotFoundError):
        inputs.add_note(error, f"That was on {platform.node()}, which {_OWN_FILES}.")
    return tracebacks.describe(error)


def note_shared_memory_full() -> None:
    if usage := machine.shared_memory():
        text = f"Shared memory ran out: /dev/shm holds {size_text(usage[0])}."
        journal.finding("shared_memory_full", text, FIXES["shared_memory_full"])
