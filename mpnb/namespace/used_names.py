"""The names that the user's code assigns, edits and calls."""

from __future__ import annotations

import ast
import builtins
import contextlib
from dataclasses import dataclass, field


def _chain(node: ast.AST) -> list[str]:
    """The names in `a.b[0].c()`, from the last to the first."""
    names = []
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(node, ast.Attribute):
            names.append(node.attr)
        node = node.func if isinstance(node, ast.Call) else node.value
    return [*names, node.id] if isinstance(node, ast.Name) else names


def _text(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


@dataclass
class UsedNames:
    """Each with the number of the last cell that used it so, if that is known."""

    assigned: dict[str, int | None] = field(default_factory=dict)
    edited: dict[str, int | None] = field(default_factory=dict)
    called: dict[str, int | None] = field(default_factory=dict)
    roots: dict[str, set[str]] = field(default_factory=dict)  # `a`, for the `c` of `a.b.c = 1`.

    def read(self, tree: ast.AST, cell: int | None = None, *, in_module: bool = False) -> None:
        """`in_module` is for code that `exec` may run in some module's own namespace."""
        for node in ast.walk(tree):
            self.note(node, cell)
            if in_module and isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                self._assign(node.id, "", cell)

    def note(self, node: ast.AST, cell: int | None) -> None:
        if isinstance(node, ast.Call):
            self._note_call(node, cell)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for decorator in node.decorator_list:
                self._note_call(ast.Call(decorator, [], []), cell)
        elif isinstance(node, ast.AugAssign):
            self._put(self.edited, _chain(node.target)[:1], cell)
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            names = _chain(node.value)
            if names[-1:] not in (["self"], ["cls"]):
                self._put(self.edited, names, cell)
                key = node.attr if isinstance(node, ast.Attribute) else _text(node.slice)
                self._assign(key, names[-1] if names else "", cell)

    @staticmethod
    def _put(table: dict[str, int | None], names: list[str], cell: int | None) -> None:
        for name in names:
            table[name] = cell or table.get(name)

    def _assign(self, name: str, root: str, cell: int | None) -> None:
        self._put(self.assigned, [name], cell)
        self.roots.setdefault(name, set()).add(root)

    def _note_call(self, node: ast.Call, cell: int | None) -> None:
        callee, *receiver = _chain(node.func) or [""]
        self._put(self.called, [callee], cell)
        self._put(self.edited, receiver, cell)
        if callee == "exec" and node.args:
            with contextlib.suppress(SyntaxError, ValueError):
                self.read(ast.parse(_text(node.args[0])), cell, in_module=True)
        if not receiver and callee in vars(builtins) and callee not in ("setattr", "delattr"):
            return
        for argument in node.args[:2]:  # As in `setattr(owner, "name", …)` or `patch("a.name")`.
            self._put(self.edited, _chain(argument)[:1], cell)
            if (name := _text(argument).rpartition(".")[2]).isidentifier():
                self._assign(name, "", cell)
                self._put(self.edited, [name], cell)
        if callee in ("update", "multiple"):
            for keyword in node.keywords:
                self._assign(keyword.arg or "", "", cell)
