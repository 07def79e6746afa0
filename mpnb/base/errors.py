"""The public exceptions, and helpers that lay out mpnb's messages for the user."""

from __future__ import annotations

import functools
import pickle
import traceback

from mpnb.base.host import host, place


class _ShortTraceback(Exception):
    def _render_traceback_(self) -> list[str]:
        """Give IPython a traceback of the user's own lines, without the machinery between them."""
        lines = []
        for frame in traceback.extract_tb(self.__traceback__):
            if frame.filename in host.cell_numbers:
                lines.append(f"{place(frame.filename, frame.lineno)}: {frame.line}")
        return [
            *lines,
            "".join(traceback.format_exception_only(self)).removeprefix("mpnb.").rstrip(),
        ]


class TransferError(_ShortTraceback, pickle.PicklingError, TypeError):
    """Something cannot cross between processes."""

    __module__ = "mpnb"


@functools.cache
def _transfer_error_class(kind: type) -> type[TransferError]:
    """Make a subclass of both `TransferError` and `kind`, which prints and pickles as the first."""
    body = {
        "__module__": "mpnb",
        "__str__": BaseException.__str__,
        "__repr__": BaseException.__repr__,
        "__reduce__": lambda error: (transfer_error_like, (kind, *error.args), vars(error)),
    }
    return type("TransferError", (TransferError, kind), body)


def transfer_error_like(kind: type | None, text: str) -> TransferError:
    """Make a `TransferError` that is also caught as `kind`, the error raised without mpnb."""
    return (_transfer_error_class(kind) if kind else TransferError)(text)


class WorkerCrash(_ShortTraceback, RuntimeError):
    """A `Pool` worker or a rank died."""

    __module__ = "mpnb"


class TaskTimeout(_ShortTraceback, TimeoutError):
    """An item ran for longer than `Mpnb.task_timeout`."""

    __module__ = "mpnb"


def message(headline: str, **details: str | None) -> str:
    """Lay out a headline over labelled lines. Underscores in a label become spaces."""
    lines = [headline]
    for label, text in details.items():
        if text:
            lines.append(f"  {label.replace('_', ' '):<12}" + text.replace("\n", "\n" + " " * 14))
    return "\n".join(lines)


def one_line(error: BaseException) -> str:
    """Return the error's type and the start of the first line of its text."""
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__


def size_text(size: float) -> str:
    """Format a number of bytes, as in "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000 or unit == "GB":
            break
        size /= 1000
    return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
