"""Runs a `.py` file as `python` does, but with mpnb on.

`runpy` is not used, as it would take the script's `__main__` away before the process exits.
"""

from __future__ import annotations

import builtins
import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from mpnb.base.host import is_mpnb_file
from mpnb.cli.reading import CannotRead
from mpnb.script.enabling import enable


def load(path: Path) -> Callable[[], int]:
    """Read the script, and return a function that runs it and returns the exit status."""
    try:
        return functools.partial(_run, os.path.abspath(path), path.read_bytes())
    except OSError as error:
        raise CannotRead(f"cannot be read: {error.strerror}") from None


def _run(file: str, source: bytes) -> int:
    """Run the source as `__main__`. A traceback begins at the script's own first frame."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", file)
    vars(main).update(__file__=file, __cached__=None, __loader__=loader, __builtins__=builtins)
    enable()
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and is_mpnb_file(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.excepthook = lambda *_: None
        raise  # Python then exits as it would have: by the signal, after a Ctrl-C.
    return 0
