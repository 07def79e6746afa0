"""Find the notebook's functions in dill's bytes, so that their globals are packed at submit."""

from __future__ import annotations

from types import CodeType, FunctionType

from mpnb.namespace import bytecode
from mpnb.namespace.bytecode import Reads

_REMEMBERED = 256  # For any other, the worker asks when it loads the function.
_saved: dict[CodeType, Reads] = {}  # The functions that dill has pickled, the latest last.


def note_dilled(function: FunctionType) -> None:
    """Remember which globals a function reads, as dill pickles it."""
    _saved.pop(function.__code__, None)
    if (reads := bytecode.reads_of_function(function)).names:
        _saved[function.__code__] = reads
    if len(_saved) > _REMEMBERED:
        oldest = next(iter(_saved.copy()))
        _saved.pop(oldest, None)


def reads_in(data: bytes) -> list[Reads]:
    """Return the reads of each remembered function whose bytecode and names are in `data`."""
    if not _saved or b"_create_function" not in data:
        return []
    return [
        reads
        for code, reads in _saved.copy().items()
        if code.co_code in data and all(n.encode() in data for n in (code.co_name, *code.co_names))
    ]
