"""Tells whether a cell goes from one import straight to another, with no other code between.

Nothing can then be changed between the two, so one comparison of the baseline serves for both.
This only saves time. Where there is any doubt the answer is no, and each import has its own.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from itertools import accumulate
from types import FrameType, ModuleType

from mpnb.base.host import host

# A line that holds only an import statement at the top level, or a comment, or neither.
_IMPORT_LINE = re.compile(r"((import|from) [\w., ]+(\([\w,\s]*\))?)?[ \t]*(#.*)?\n")


def _requests(frame: FrameType) -> Iterator[tuple[str, str | None]]:
    """Yield what the statements from this frame's on will ask for: a module, and a name in it."""
    text = "".join(linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :])
    end = 0
    while line := _IMPORT_LINE.match(text, end):
        end = line.end()
    for statement in ast.parse(text[:end]).body:
        if isinstance(statement, ast.Import):
            yield from ((alias.name, None) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield from ((statement.module, alias.name) for alias in statement.names)
        else:
            return


def _may_be_lazy(frame: FrameType) -> bool:
    """Whether a plain import statement may be put off, as it can be from Python 3.15."""
    return "__lazy_modules__" in frame.f_globals or getattr(sys, "get_lazy_imports", str)() == "all"


def next_import(frame: FrameType) -> str | None:
    """Return the module that a cell will load next, if no other code can run before that.

    `frame` is that of an import statement, which has just loaded a module.
    """
    if frame.f_code.co_filename not in host.cell_numbers or _may_be_lazy(frame):
        return None
    for module, name in _requests(frame):
        for part in accumulate(module.split("."), "{}.{}".format):
            if part not in sys.modules:
                return None if module in sys.modules else part
            if type(sys.modules[part]) is not ModuleType:  # Its class may run code on any access.
                return None
        variables = vars(sys.modules[module])
        if name and name not in variables:
            is_computed = "__getattr__" in variables or hasattr(ModuleType, name)
            if is_computed or "__path__" not in variables:
                return None
            if (submodule := f"{module}.{name}") not in sys.modules:
                return submodule
    return None
