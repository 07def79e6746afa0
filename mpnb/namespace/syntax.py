"""Answers questions about a cell's statements from their syntax alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def dotted(node: ast.AST) -> tuple[str, ...] | None:
    """Return `a.b.c` as its three names, or None for any other kind of expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return (node.id, *reversed(parts)) if isinstance(node, ast.Name) else None


def container(node: ast.AST) -> ast.AST:
    """Return what an expression's first subscript reaches into: `a.b` for `a.b[0].c[1]`."""
    found = node
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Subscript):
            found = node.value
        node = node.value
    return found


def outside_definitions(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and those below it, without entering functions, lambdas or classes."""
    yield node
    if not isinstance(node, Definition | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from outside_definitions(child)


def run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that run when a statement does: all but the bodies of functions."""
    yield node
    later = node.body if isinstance(node, _Function) else []
    for child in ast.iter_child_nodes(node):
        if child is not later and not (isinstance(later, list) and child in later):
            yield from run_at_once(child)


def names_bound(node: ast.AST) -> set[str]:
    """Return the names that a statement assigns, defines or imports in its own scope."""
    if isinstance(node, Definition):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, Comprehension | ast.Lambda):
        return set()
    return set().union(*map(names_bound, ast.iter_child_nodes(node)))


def names_assigned_by(statements: list[ast.stmt]) -> set[str]:
    """Return the names that these statements assign with `=` or `+=`, under no condition."""
    kinds = ast.Assign, ast.AugAssign, ast.AnnAssign
    plain = (node for node in statements if isinstance(node, kinds) and node.value)
    return set().union(*map(names_bound, plain))


def names_changed(node: ast.AST) -> set[str]:
    """Return the variables that a statement assigns into, as `table[key] = value` does."""
    changed: set[str] = set()
    for part in outside_definitions(node):
        if isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            changed.update((dotted(container(part)) or ())[:1])
    return changed


def names_read_at_once(node: ast.AST) -> set[str]:
    """Return the names that a statement reads as it runs, outside the bodies of functions."""
    names = set()
    for part in run_at_once(node):
        if isinstance(part, ast.AugAssign):
            part = part.target
        elif not isinstance(getattr(part, "ctx", None), ast.Load):
            continue
        if isinstance(part, ast.Name):
            names.add(part.id)
    return names


def is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) in (
        "__name__ == '__main__'",
        "'__main__' == __name__",
    )


def uses_shell(node: ast.AST) -> bool:
    """Whether a node is or holds a magic or a `!` line, or what `mpnb export` makes of one."""
    return "get_ipython" in names_read_at_once(node) or any(
        dotted(part) == ("mpnb", "script") for part in run_at_once(node)
    )


def declares(node: ast.AST) -> bool:
    """Whether a statement only imports and defines, perhaps under an `if` or a `try`."""
    if isinstance(node, Definition | Import) or type(node).__name__ == "TypeAlias":
        return True
    if not isinstance(node, ast.If | ast.Try) or is_main_guard(node):
        return False
    inner = [p for p in outside_definitions(node) if isinstance(p, ast.stmt)]
    harmless = all(
        isinstance(p, Definition | Import | ast.If | ast.Try | ast.Pass | ast.Raise)
        or is_literal_assignment(p)
        for p in inner
    )
    return harmless and any(isinstance(p, Definition | Import) for p in inner)


def is_literal_assignment(node: ast.AST) -> bool:
    """Whether a statement gives names a value that involves no call and no variable."""
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return False
    plain = not any(isinstance(part, ast.Call | ast.Name) for part in ast.walk(node.value))
    return plain and not names_changed(node)


def opens_for_writing(node: ast.AST) -> bool:
    """Whether a statement seems to open a file for writing, as `open(path, "w")` does."""
    for call in run_at_once(node):
        if not isinstance(call, ast.Call):
            continue
        name = ast.unparse(call.func).rpartition(".")[2].lower()
        modes = [*call.args[:2], *(k.value for k in call.keywords if k.arg == "mode")]
        if ("open" in name or "file" in name) and any(map(_is_writing_mode, modes)):
            return True
    return False


def _is_writing_mode(node: ast.expr) -> bool:
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        return False
    letters = set(node.value)
    return letters <= set("rwxabt+") and not letters.isdisjoint("wxa+")
