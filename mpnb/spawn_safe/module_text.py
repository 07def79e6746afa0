"""In the kernel: writes a `%%spawn_safe` cell as a file that can be imported without mpnb.

The file has the cell's statements, and those of earlier cells that they rest on. Imports,
definitions and what those need run on import. The rest goes under a main guard.
"""

from __future__ import annotations

import ast
import builtins
import textwrap
from typing import NamedTuple

from mpnb.base.host import host
from mpnb.namespace import bytecode, syntax
from mpnb.namespace.cells import Cell, record

_GUARD = 'if __name__ == "__main__":'


class Statement(NamedTuple):
    """A top-level statement, with the order of its cell and its position in that cell."""

    order: int
    position: int
    cell: Cell
    node: ast.stmt

    @property
    def place(self) -> tuple[int, int]:
        return self.order, self.position


def _statements(cell: Cell) -> list[Statement]:
    return [Statement(cell.order, i, cell, node) for i, node in enumerate(cell.statements())]


def _names_read(node: ast.stmt) -> set[str]:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    compiled = compile(ast.Module([node], []), "", "exec", flags, dont_inherit=True)
    return bytecode.reads_of(compiled).names | syntax.names_read_at_once(node)


def _makers(name: str, before: tuple[int, int]) -> list[Statement]:
    """Return the last statement before a place to bind a name, and those that then change it."""
    found: list[Statement] = []
    for cell in reversed(record.cells[: before[0] + 1]):
        if name not in cell.binds and "*" not in cell.binds:
            continue
        for statement in reversed(_statements(cell)):
            node = statement.node
            if statement.place >= before or syntax.uses_shell(node):
                continue
            bound = syntax.names_bound(node)
            by_star = "*" in bound and name not in vars(builtins)
            if by_star or name in bound or name in syntax.names_changed(node):
                found.append(statement)
            # `import a.b` and `import a.c` both bind `a`, and both are needed.
            dotted = isinstance(node, ast.Import) and any("." in a.name for a in node.names)
            if name in bound and not dotted:
                return found
    return found


def _needs(statement: Statement, end: tuple[int, int]) -> list[Statement]:
    """Return the statements that make the names which this one reads."""
    at_once = syntax.names_read_at_once(statement.node)
    # A function reads its globals when it is called, so it needs their latest assignments.
    later = _names_read(statement.node) - at_once
    places = [(name, statement.place) for name in at_once] + [(name, end) for name in later]
    return [maker for name, place in places for maker in _makers(name, place)]


def _with_all_they_need(roots: list[Statement], end: tuple[int, int]) -> set[Statement]:
    found: set[Statement] = set()
    while roots:
        if (statement := roots.pop()) not in found:
            found.add(statement)
            roots += _needs(statement, end)
    return found


def _text(statement: Statement, *, indented: bool) -> str:
    """Return a statement's source as the user wrote it, where it can be copied line by line."""
    node, lines = statement.node, statement.cell.source().split("\n")
    first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))])
    own_lines = lines[first - 1 : node.end_lineno]
    rest_of_line = own_lines[-1].encode()[node.end_col_offset :].strip()
    # Indenting would change a string that spans lines, and a line may hold other statements.
    spans_lines = any(
        isinstance(part, ast.Constant | ast.JoinedStr) and part.lineno != part.end_lineno
        for part in ast.walk(node)
    )
    if indented and spans_lines:
        guard = ast.If(ast.Constant(True), [node], [])
        return ast.unparse(guard).partition("\n")[2]
    alone = not node.col_offset and rest_of_line[:1] in (b"", b"#")
    text = "\n".join(own_lines) if alone else ast.unparse(node)
    return textwrap.indent(text, "    ") if indented else text


def _awaits(node: ast.stmt) -> bool:
    kinds = ast.Await, ast.AsyncFor, ast.AsyncWith
    return any(isinstance(part, kinds) for part in syntax.outside_definitions(node))


def _defines(node: ast.stmt) -> bool:
    """Whether a statement imports or defines something.

    An assignment may make a class too, as with `namedtuple`, which is pickled by its name.
    """
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return syntax.declares(node)
    made = ((name, host.main_namespace.get(name)) for name in syntax.names_bound(node))
    return any(
        isinstance(value, type) and (value.__module__, value.__qualname__) == ("__main__", name)
        for name, value in made
    )


def module_text(cell: Cell) -> str:
    end = cell.order + 1, 0
    own = [s for s in _statements(cell) if not syntax.uses_shell(s.node)]
    everything = sorted(_with_all_they_need(list(own), end), key=lambda s: s.place)
    # Also those that only guarded statements use: a script's workers find them by importing it.
    used = _with_all_they_need([s for s in everything if _defines(s.node)], end)
    futures = [
        ast.unparse(s.node)
        for earlier in record.cells[: cell.order + 1]
        if "annotations" in earlier.binds
        for s in _statements(earlier)
        if getattr(s.node, "module", None) == "__future__"
    ]
    pieces = [f'"""Written from cell {cell.number} of a notebook."""', *dict.fromkeys(futures)]
    guarded: set[str] = set()  # Names that exist only when the file is run as a script.
    inside_guard = False
    for statement in everything:
        node = statement.node
        if getattr(node, "module", None) == "__future__":
            continue
        if _awaits(node):  # Only a notebook allows that outside a function.
            pieces.append(textwrap.indent(ast.unparse(node), "# "))
            guarded |= syntax.names_bound(node)
            continue
        needs_guard = (
            not (statement in used or isinstance(node, syntax.Import))
            or statement.cell.started_workers(node)
            or not guarded.isdisjoint(syntax.names_read_at_once(node))
        )
        bound = syntax.names_bound(node)
        is_guard = syntax.is_main_guard(node)
        guarded = guarded | bound if needs_guard or is_guard else guarded - bound
        needs_guard = needs_guard and not is_guard
        if needs_guard and not inside_guard:
            pieces.append(f"\n{_GUARD}")
        leaves_guard = inside_guard and not needs_guard
        gap = "\n" if isinstance(node, syntax.Definition) or leaves_guard else ""
        pieces.append(gap + _text(statement, indented=needs_guard))
        inside_guard = needs_guard
    return "\n".join(pieces) + "\n"
