"""Compiles a background cell, and finds the names that it reads and assigns."""

from __future__ import annotations
import __future__

import ast
import contextlib
import keyword
import re
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import NamedTuple

from mpnb.base.host import host
from mpnb.namespace import bytecode, serials, syntax
from mpnb.namespace.cells import Record
from mpnb.namespace.scripts import variables
from mpnb.serialize import inspection

_READS_ANY_NAME = {"dir", "eval", "exec", "globals", "locals", "vars"}


class CompiledCell(NamedTuple):
    # Each statement's code, wrapped in a function, as which it is sent with the globals it reads.
    statements: list[FunctionType]
    shows_value: bool  # The last is an expression, whose value is displayed.
    modules: list[str]  # The names in its imports, some of which are of modules.
    reads: set[str]
    assigns: set[str]
    always_assigns: set[str]  # Outside any `if`, loop or `try`.
    imports: set[str]  # Of those that it assigns.


def parse_names(line: str) -> list[str]:
    """Return the names on the first line of a `%%background` cell. Raises `ValueError`."""
    names = line.partition("#")[0].replace(",", " ").split()
    if wrong := [name for name in names if not name.isidentifier() or keyword.iskeyword(name)]:
        raise ValueError(
            f"{wrong[0]!r} is not a variable's name. Write %%background, and then the variables "
            "that the cell changes in place and should return."
        )
    return list(dict.fromkeys(names))


def _magics_text(tree: ast.AST) -> Iterator[str]:
    """Yield the text that the cell's magics and `!` lines are given, which may be code."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and syntax.uses_shell(node.func):
            constants = (part.value for part in node.args if isinstance(part, ast.Constant))
            yield from (text for text in constants if isinstance(text, str))


def _is_del(node: ast.Name) -> bool:
    return isinstance(node.ctx, ast.Del)


def compile_cell(tree: ast.Module, filename: str, *, shows_value: bool) -> CompiledCell:
    """Compile each statement by itself, as IPython does. Raises `SyntaxError`."""
    last = tree.body[-1] if tree.body else None
    shows_value &= isinstance(last, ast.Expr)
    flags, statements = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, []
    for node in tree.body:
        if shows_value and node is last and isinstance(node, ast.Expr):
            code = compile(ast.Expression(node.value), filename, "eval", flags, dont_inherit=True)
        else:
            code = compile(ast.Module([node], []), filename, "exec", flags, dont_inherit=True)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        statements.append(FunctionType(code, host.main_namespace))
    reads = {name for each in statements for name in bytecode.reads_of(each.__code__).names}
    reads.update(node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and _is_del(node))
    assigns = syntax.names_bound(tree) - {"*"}
    for text in _magics_text(tree):
        reads.update(re.findall(r"[^\W\d]\w*", text))
        with contextlib.suppress(SyntaxError, ValueError):
            assigns |= syntax.names_bound(ast.parse(text))
    if reads & _READS_ANY_NAME:
        reads.update(serials.user_names())
    always = syntax.names_assigned_by(tree.body)
    own = Record()
    own.read_imports(tree)
    importing = (node for node in syntax.outside_definitions(tree) if isinstance(node, ast.alias))
    imports = set[str]().union(*map(syntax.names_bound, importing))
    return CompiledCell(statements, shows_value, list(own.imports), reads, assigns, always, imports)


def reached_from(names: Iterable[str]) -> dict[str, object]:
    """Return these variables, and those that the code in their values reads."""
    found: dict[str, object] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in found and serials.is_user_name(name):
            found[name] = value = variables[name]
            waiting += inspection.survey(value).reads.names
    return found
