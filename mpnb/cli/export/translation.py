"""Turns one cell into plain Python, and keeps its comments and its layout."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from IPython.core.inputtransformer2 import TransformerManager

from mpnb.cli.check.parsing import BARE_MAGIC
from mpnb.cli.export import magics
from mpnb.cli.export.coroutines import as_coroutine, needs_a_loop
from mpnb.cli.export.layout import Edit, block, edited
from mpnb.cli.export.magics import CannotExport, NotNeeded
from mpnb.cli.reading import Cell
from mpnb.namespace import syntax
from mpnb.namespace.cells import ASYNC_CELL


@dataclass
class Translation:
    code: str = ""
    futures: list[str] = field(default_factory=list)  # These imports must begin the file.
    left_out: list[str] = field(default_factory=list)  # The magics that became comments.
    background: list[ast.stmt] = field(default_factory=list)  # What the code has only as a string.


def _as_python(source: str) -> str:
    """Return the cell as IPython would run it, with each magic as a call of `get_ipython()`."""
    if BARE_MAGIC.fullmatch(source.strip()):
        try:
            ast.parse(source.strip())
        except SyntaxError:
            source = "%" + source.strip()
    try:
        return str(TransformerManager().transform_cell(source))
    except RuntimeError as error:  # IPython translates only so many magics in one cell.
        raise CannotExport(str(error)) from None


def _magic_in(node: ast.AST) -> tuple[str, list[str]] | None:
    """Return the method and arguments of `get_ipython().method(...)`, if the node is that.

    The arguments must all be literal strings, as they are in a translated magic.
    """
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments, []):
            texts = [getattr(each, "value", None) for each in arguments]
            if all(type(text) is str for text in texts):
                return method, list(map(str, texts))
    return None


def _ends_in_value(code: str) -> bool:
    """Whether the cell ends with a value that a script should print.

    A call is made for its effect. Any other value that ends a cell is there to be seen, unless it
    is None or a semicolon follows it.
    """
    statements = ast.parse(code).body
    node = statements[-1] if statements else None
    if not isinstance(node, ast.Expr):
        return False
    if isinstance(node.value, ast.Call | ast.Await):
        return _is_query_magic(node.value)
    rest = code.split("\n")[(node.end_lineno or 0) - 1].encode()[node.end_col_offset :]
    return not rest.lstrip().startswith(b";") and ast.unparse(node) != "None"


def shows_value(source: str) -> bool:
    """Whether a script prints the value that the cell ends with."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _ends_in_value(_as_python(re.sub(r"\A\s*(%%.*\n)+", "", source)))
    except (SyntaxError, ValueError, RecursionError, CannotExport):
        return False


def _is_query_magic(node: ast.expr) -> bool:
    """Whether the node is a magic that is there only for its value, such as `%pwd`."""
    match _magic_in(node):
        case ("getoutput", _) | ("run_line_magic", ["pwd" | "sx", _]):
            return True
        case "run_line_magic", ["env", line]:
            return not re.search(r"[= ]", line.strip())
    return False


def _top_level_globals(node: ast.AST) -> Iterator[ast.Global]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Global):
            yield child
        elif not isinstance(child, syntax.Definition):
            yield from _top_level_globals(child)


def _has_spawn_safe(calls: list[str]) -> bool:
    return any(call.startswith("mpnb.script.spawn_safe(") for call in calls)


def _cell_magic_in(code: str) -> list[str] | None:
    """Return the name, the line and the body of the cell magic that is the whole of this code."""
    match ast.parse(code).body:
        case [ast.Expr(value)]:
            match _magic_in(value):
                case "run_cell_magic", [name, line, body]:
                    return [name, line, body]
    return None


def _own_magics(source: str) -> tuple[list[tuple[str, str]], str]:
    """Return the name and the line of each of mpnb's magics that begin a cell, and the rest."""
    found = []
    while magic := _cell_magic_in(_as_python(source)):
        name, line, body = magic
        if name not in (*magics.WHOLE_CELL_MAGICS, "background"):
            break
        found.append((name, line))
        source = body
    return found, source


class _Translator:
    """Translates one cell, and collects its `__future__` imports and unneeded magics."""

    def __init__(self, *, in_background: bool = False) -> None:
        self.result = Translation()
        self._in_background = in_background  # Such code is compiled apart from the script.

    def cell(self, source: str) -> tuple[list[str], str]:
        """Return the calls that must stand at the top of the cell, and the rest of its code.

        The body of a cell magic is translated as a cell in turn.
        """
        code = _as_python(source)
        match _cell_magic_in(code):
            case [name, line, body]:
                own, below = _own_magics(source)
                if own and self._in_background:
                    raise CannotExport(f"`%%{name}` must be next to `%%background`, at the top")
                if "background" in dict(own):
                    return self._background(own, below)
                heading, has_code = magics.cell_magic(name, line, body)
                if not has_code:
                    return [], heading
                top, rest = self.cell(body)
                if name in magics.WHOLE_CELL_MAGICS:
                    return [heading, *top], rest
                if _has_spawn_safe(top):
                    raise CannotExport("`%%spawn_safe` must be the first line of its cell")
                return top, block(heading, rest)
        is_shown = _ends_in_value(code)
        code = self._lines(code)
        if is_shown:
            last = ast.parse(code).body[-1]
            value = ast.get_source_segment(code, last)
            is_tuple = isinstance(getattr(last, "value", None), ast.Tuple)
            shown = f"({value})" if is_tuple else value
            code = edited(code, [(last, f"mpnb.script.display({shown})")])
        return [], code.strip("\n")

    def _background(self, own: list[tuple[str, str]], body: str) -> tuple[list[str], str]:
        """Translate a cell that has `%%background` among these magics of mpnb's, as `cell` does."""
        lines = dict(own)
        if "spawn_safe" in lines:
            raise CannotExport("`%%spawn_safe` cannot go with `%%background`")
        if "single_process" in lines:  # The cell runs in place.
            others = [f"%%{name} {line}\n" for name, line in own if name != "background"]
            return self.cell("".join([*others, body]))
        if "cluster" in lines:
            raise CannotExport("`%%cluster` cannot go with `%%background`")
        if len(lines) < len(own):
            raise CannotExport("only one `%%checkpoint` can go with one `%%background`")
        inner = _Translator(in_background=True)
        _, code = inner.cell(body)
        compile(code, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        self.result.left_out += inner.result.left_out
        self.result.background += ast.parse(code).body
        return [], magics.background(lines["background"], code, lines.get("checkpoint"))

    def _lines(self, code: str) -> str:
        """Replace the line magics, `__future__` imports and top-level `global`s."""
        edits: list[Edit] = []
        tree = ast.parse(code)
        # A `global` does nothing at the top level, and in one file Python refuses it after an
        # earlier cell has used the name.
        edits += [(node, "pass") for node in _top_level_globals(tree)]
        for node in ast.walk(tree):
            is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
            if isinstance(node, ast.stmt) and is_future and not self._in_background:
                self.result.futures.append(ast.unparse(node))
                may_share_line = ";" in code.split("\n")[node.lineno - 1]
                edits.append((node, "pass" if may_share_line else ""))
            elif isinstance(node, ast.Expr | ast.Assign) and (magic := _magic_in(node.value)):
                edits.append(self._statement(node, code, *magic))
        return edited(code, edits)

    def _statement(
        self, node: ast.Expr | ast.Assign, code: str, method: str, texts: list[str]
    ) -> Edit:
        """Return the edit for a statement that is a magic, or assigns one's value."""
        match method, texts:
            case "system" | "getoutput", [command]:
                return node.value, magics.shell(command, keeps_output=method == "getoutput")
            case "run_line_magic", ["time", line]:
                timed = self._lines(_as_python(line)).strip()
                targets = [ast.unparse(target) for target in getattr(node, "targets", ())]
                return node, block("with mpnb.script.time():", " = ".join([*targets, timed]))
            case "run_line_magic", [name, line]:
                try:
                    return node.value, magics.line_magic(name, line)
                except NotNeeded:
                    magic = " ".join(f"%{name} {line}".split())
                    self.result.left_out.append(magic)
                    # An indented magic may be the only statement of its block.
                    return node, f"pass  # {magic}" if node.col_offset else f"# {magic}"
            case "run_cell_magic", [name, line, body]:
                top, rest = self.cell(f"%%{name} {line}\n{body}")
                return node, "\n".join([*top, rest])
        return node.value, str(ast.get_source_segment(code, node.value))


def translate(cell: Cell) -> Translation:
    """Turn a cell into plain Python, or raise `CannotExport` or `SyntaxError`."""
    translator = _Translator()
    top, code = translator.cell(cell.source)
    if needs_a_loop(code):
        code = as_coroutine(code, f"{ASYNC_CELL}{cell.number}")
    if cell.may_fail:
        if _has_spawn_safe(top):
            raise CannotExport("a `%%spawn_safe` cell cannot be tagged `raises-exception`")
        top, code = [], block("with mpnb.script.may_fail():", "\n".join([*top, code]))
    translator.result.code = "\n".join([*top, code]).strip("\n")
    return translator.result
