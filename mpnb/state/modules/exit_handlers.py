"""Reads a module's bytecode to find the names that its exit handlers use.

A module may note the folder that it has made, or the rows that it has yet to write, and see to them
at exit. A worker that was sent those notes would remove the kernel's folder, or write its rows
again. `atexit` cannot list its handlers, so they are found in the code that registers them.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType

from mpnb.state.modules import baseline, library_code
from mpnb.state.modules.accessors import module_dict

_REGISTRARS = frozenset({"atexit", "finalize"})


def _registered_by(code: CodeType) -> Iterator[str | CodeType]:
    """Yield the names and the code in each statement that registers an exit handler."""
    statement: list[str | CodeType] = []
    for instruction in dis.get_instructions(code) if _REGISTRARS & set(code.co_names) else ():
        if type(instruction.argval) is CodeType or instruction.opcode in dis.hasname:
            statement.append(instruction.argval)
        if instruction.opname.startswith(("STORE_", "POP_TOP", "RETURN_")):
            if "atexit" in statement or {"weakref", "finalize"} <= set(statement):
                yield from statement
            statement = []


@functools.lru_cache(maxsize=1024)
def _names_used(module: str, package: baseline.Package, _version: int) -> frozenset[str]:
    """Do the work of `names_used`. `_version` only keeps the cache from going stale."""
    variables = module_dict(package.modules[module][0])
    may_register = (
        "atexit" in variables
        or "weakref" in variables
        or any("atexit" in f.code.co_names for f in library_code.functions_of(module))
    )
    top = library_code.module_code(module) if may_register else None
    codes = list(library_code.with_nested(top)) if top else []
    waiting, names = [part for code in codes for part in _registered_by(code)], set[str]()
    for part in waiting:  # It grows as the loop goes.
        if isinstance(part, CodeType):
            waiting += (name for code in library_code.with_nested(part) for name in code.co_names)
        elif part not in names:
            names.add(part)
            waiting += (code for code in codes if code.co_name == part)
    return frozenset(names)


def names_used(module: str, package: baseline.Package) -> frozenset[str]:
    """Return the names in a module's exit handlers, and in the functions of it that they call."""
    if module not in package.modules:
        return frozenset()
    return _names_used(module, package, package.version)
