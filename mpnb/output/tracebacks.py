"""Puts a worker's traceback in the notebook's terms: cells and lines, without mpnb's frames.

The worker describes the error, and the kernel attaches that text to it.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]

from mpnb.base.errors import TransferError
from mpnb.base.host import host, is_mpnb_file, place
from mpnb.state.receiver import explain_missing

_FRAME = re.compile(r'File "(.*?)", line (\d+)')
_PLUMBING = re.compile(
    r"[/\\](multiprocess(ing)?[/\\](pool|process)|concurrent[/\\]futures[/\\](_base|process)|bdb)\.py$"
)


def is_plumbing(filename: str) -> bool:
    """Whether a file's frames only lead from a cell to its task, and so are hidden."""
    return is_mpnb_file(filename) or bool(_PLUMBING.search(filename))


def with_cell_names(text: str) -> str:
    """Replace the file names that the shell made up for cells, in a traceback's text."""

    def rename(match: re.Match[str]) -> str:
        return place(match[1], int(match[2])) if match[1] in host.cell_numbers else match[0]

    return _FRAME.sub(rename, text)


def describe(error: BaseException) -> tuple[BaseException, str]:
    """In a worker: return the error to report, and its traceback as text."""
    error = explain_missing(error)
    report = traceback.TracebackException.from_exception(error, compact=True)
    waiting: list[traceback.TracebackException | None] = [report]
    while waiting:
        if part := waiting.pop():
            part.stack[:] = [frame for frame in part.stack if not is_plumbing(frame.filename)]
            if isinstance(error, TransferError):
                part.__context__ = None
            waiting += [part.__cause__, part.__context__, *(part.exceptions or ())]
    return error, with_cell_names("".join(report.format()))


def attach(
    error: BaseException, text: str, cause: Callable[[str], BaseException] = RemoteTraceback
) -> BaseException:
    """In the kernel: make the worker's traceback the error's cause, as stock pools do."""
    BaseException.__dict__["__cause__"].__set__(error, cause(f'\n"""\n{text}"""'))
    return error
