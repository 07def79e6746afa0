"""Has a worker make a script's variable that cannot be copied, by running the script's top level.

A script with a main guard is written for workers that do so, as stock spawn's do. `recipe` runs in
the parent, and the call that it returns runs in the worker.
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


def _binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, syntax.Definition):
        return False
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return any(node.id == name and isinstance(node.ctx, ast.Store) for node in names)


def recipe(name: str) -> tuple[Call, Reads] | None:
    """Return a call that makes a variable, if the script assigns it only outside its guard."""
    if host.front_end != "script" or not record.script or host.in_worker:
        return None
    statements = [statement for cell in record.cells for statement in cell.statements()]
    binders = [statement for statement in statements if _binds(statement, name)]
    has_guard = any(map(syntax.is_main_guard, statements))
    if not (binders and has_guard) or any(map(syntax.is_main_guard, binders)):
        return None
    return Call(_variable, record.script, name), Reads()


@functools.cache
def _top_level(file: str) -> dict[str, object]:
    """Run a script as stock spawn would, once, and return its globals."""
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # So that code outside the guard cannot start workers for ever.
    try:
        return runpy.run_path(file, run_name="__mp_main__")
    finally:
        del process._inheriting


def _variable(file: str, name: str) -> object:
    return _top_level(file)[name]
