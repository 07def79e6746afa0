"""Finds the variables that a cell will read before it has assigned them."""

from __future__ import annotations

import ast
from types import FunctionType

from mpnb.namespace import bytecode, syntax
from mpnb.namespace.scripts import variables

_FIRST = "generators", "iter", "value"  # The fields that are evaluated before a node's others.


def _visit(node: ast.AST, bound: set[str], read: set[str]) -> None:
    if isinstance(node, syntax.Definition | ast.alias):
        bound |= syntax.names_bound(node)
    elif isinstance(node, ast.Name):
        if isinstance(node.ctx, ast.Store):
            bound.add(node.id)
        else:
            read |= _with_all_it_reads(node.id) - bound
    elif not isinstance(node, ast.Lambda):
        if isinstance(node, ast.AugAssign):
            read |= syntax.names_bound(node.target) - bound
        scope = set(bound) if isinstance(node, syntax.Comprehension) else bound
        fields = dict(ast.iter_fields(node))
        first = [name for name in _FIRST if name in fields]
        for name in dict.fromkeys([*first, *fields]):
            for part in fields[name] if isinstance(fields[name], list) else [fields[name]]:
                if isinstance(part, ast.AST):
                    _visit(part, scope, read)


def _with_all_it_reads(name: str) -> set[str]:
    """Return a name, and if it is a function's, the globals that it and its helpers read."""
    found, waiting = set(), [name]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            if type(value := variables.get(name)) is FunctionType:
                waiting += bytecode.reads_of_function(value).names
    return found


def _waits(node: ast.stmt) -> bool:
    """Whether a statement has `%mpnb wait` in it."""
    texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
    return syntax.uses_shell(node) and any(str(text).split()[:1] == ["wait"] for text in texts)


def names_needed(tree: ast.AST) -> set[str]:
    """Return the names whose present values a cell reads, up to any `%mpnb wait`."""
    read: set[str] = set()
    bound: set[str] = set()
    for node in getattr(tree, "body", ()):
        if _waits(node):
            break
        _visit(node, bound, read)
    return read
