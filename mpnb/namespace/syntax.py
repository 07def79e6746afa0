"""Questions about a cell's statements that their syntax alone can answer."""

from __future__ import annotations

import ast
from collections.abc import Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def dotted(node: ast.AST) -> tuple[str, ...] | None:
    """`a.b.c` as its three names."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return (node.id, *reversed(parts)) if isinstance(node, ast.Name) else None


def container(node: ast.AST) -> ast.AST:
    """What `a.b[0].c[1]` reaches into: `a.b`."""
    found = node
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Subscript):
            found = node.value
        node = node.value
    return found


def outside_definitions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, Definition | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from outside_definitions(child)


def run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """Everything but the bodies of functions."""
    yield node
    later = node.body if isinstance(node, _Function) else []
    for child in ast.iter_child_nodes(node):
        if child is not later and not (isinstance(later, list) and child in later):
            yield from run_at_once(child)


def names_bound(node: ast.AST) -> set[str]:
    if isinstance(node, Definition):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, _Comprehension | ast.Lambda):
        return set()
    return set().union(*map(names_bound, ast.iter_child_nodes(node)))


def names_changed(node: ast.AST) -> set[str]:
    """The variables that a statement assigns into, as `table[key] = value` does."""
    changed: set[str] = set()
    for part in outside_definitions(node):
        if isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            changed.update((dotted(container(part)) or ())[:1])
    return changed


def names_read_at_once(node: ast.AST) -> set[str]:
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
    """Whether it is, or holds, a magic or a `!` line, or what `mpnb export` makes of one."""
    return "get_ipython" in names_read_at_once(node) or any(
        dotted(part) == ("mpnb", "script") for part in run_at_once(node)
    )


def declares(node: ast.AST) -> bool:
    """Whether it only imports and defines, perhaps under an `if` or a `try`."""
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
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return False
    plain = not any(isinstance(part, ast.Call | ast.Name) for part in ast.walk(node.value))
    return plain and not names_changed(node)


def opens_for_writing(node: ast.AST) -> bool:
    for call in run_at_once(node):
        if isinstance(call, ast.Call):
            name = ast.unparse(call.func).rpartition(".")[2].lower()
            modes = [*call.args[:2], *(k.value for k in call.keywords if k.arg == "mode")]
            for mode in modes if "open" in name or "file" in name else ():
                text = mode.value if isinstance(mode, ast.Constant) else None
                if (
                    isinstance(text, str)
                    and set(text) <= set("rwxabt+")
                    and set(text) & set("wxa+")
                ):
                    return True
    return False
