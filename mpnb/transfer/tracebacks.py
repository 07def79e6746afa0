"""A worker's traceback in the notebook's terms: cells and lines, and none of mpnb's own frames."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable
from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]

from mpnb.base.errors import TransferError
from mpnb.base.host import host, is_ours, place
from mpnb.transfer import identity
from mpnb.transfer.cells import record
from mpnb.transfer.holdings import explain_missing

_FRAME = re.compile(r'File "(.*?)", line (\d+)')
# Calls whose effects follow to workers by other means.
_CARRIED = {"os", "sys", "logging", "warnings", "random", "copyreg", "time", "builtins", "mpnb"}


def with_cell_names(text: str) -> str:
    def rename(match: re.Match[str]) -> str:
        return place(match[1], int(match[2])) if match[1] in host.cell_numbers else match[0]

    return _FRAME.sub(rename, text)


def _note_unseen_calls(error: BaseException) -> None:
    """A library that was configured by a call in a cell is unconfigured in a spawned worker."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = {str(f.f_globals.get("__name__")).partition(".")[0] for f, _ in frames}
    packages -= _CARRIED | {"multiprocessing", "concurrent"}
    calls = [
        f"{'.'.join(path)}() in {where}"
        for path, (_, where) in record.facts.calls.items()
        if path[0] in packages and not re.search("seed|^set_(num|default|grad)|save", path[-1])
    ]
    if calls:
        error.add_note(
            f"mpnb: the notebook called {', '.join(calls[-3:])}, but workers do not repeat calls. "
            "If they need that, start that cell with %%spawn_safe --setup."
        )


def describe(error: BaseException) -> tuple[BaseException, str]:
    """In a worker: the error to report, and its traceback as text."""
    error = explain_missing(error)
    if not identity.forked and not isinstance(error, TransferError):
        with contextlib.suppress(AttributeError, TypeError):  # A frozen exception takes no note.
            _note_unseen_calls(error)
    report = traceback.TracebackException.from_exception(error, compact=True)
    waiting: list[traceback.TracebackException | None] = [report]
    while waiting:
        if part := waiting.pop():
            part.stack[:] = [frame for frame in part.stack if not is_ours(frame.filename)]
            if isinstance(error, TransferError):
                part.__context__ = None
            waiting += [part.__cause__, part.__context__, *(part.exceptions or ())]
    return error, with_cell_names("".join(report.format()))


def attach(
    error: BaseException, text: str, cause: Callable[[str], BaseException] = RemoteTraceback
) -> BaseException:
    """In the notebook: give it the worker's traceback, in the place where stock pools put it."""
    BaseException.__dict__["__cause__"].__set__(error, cause(f'\n"""\n{text}"""'))
    return error
