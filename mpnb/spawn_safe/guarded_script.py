"""A script with a main guard is written for workers that run its top level, as stock spawn's do.

So when one of its top-level variables cannot be copied, the worker gets it in that way.
"""

from __future__ import annotations

import ast
import functools
import multiprocessing
import runpy
from typing import Any

from mpnb.base.host import host
from mpnb.namespace import syntax
from mpnb.namespace.bytecode import Reads
from mpnb.namespace.cells import record
from mpnb.serialize.calls import Call

_GUARDS = "__name__ == '__main__'", "'__main__' == __name__"


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in _GUARDS


def _binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, syntax.Definition):
        return False
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return any(node.id == name and isinstance(node.ctx, ast.Store) for node in names)


def recipe(name: str) -> tuple[Call, Reads] | None:
    """For a variable that the script assigns outside its guard, and not under it."""
    if host.front_end != "script" or not record.script or host.in_worker:
        return None
    statements = [statement for cell in record.cells for statement in cell.statements()]
    binders = [statement for statement in statements if _binds(statement, name)]
    if not (binders and any(map(_is_guard, statements))) or any(map(_is_guard, binders)):
        return None
    return Call(_variable, record.script, name), Reads()


@functools.cache
def _top_level(file: str) -> dict[str, Any]:
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # So that code outside the guard cannot start workers for ever.
    try:
        return runpy.run_path(file, run_name="__mp_main__")
    finally:
        del process._inheriting


def _variable(file: str, name: str) -> object:
    return _top_level(file)[name]
