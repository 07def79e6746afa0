"""A notebook's cells as one script."""

from __future__ import annotations

import ast
import re
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from mpnb.cli.export.magics import CannotExport
from mpnb.cli.export.translation import translate
from mpnb.cli.reading import Cell
from mpnb.namespace import syntax

_SHELLS_NAMES = re.compile(r"get_ipython|In|Out|_{1,3}|_i{1,3}|_i?\d+|_[iod]h|_exit_code")
_HEADING = """\
# Written by `mpnb export`. Run it with python; it needs no main guard.
#
# From {name}"""


@dataclass
class Script:
    text: str = ""
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    imported: set[str] = field(default_factory=set)


def _comment(text: str) -> str:
    lines = text.replace("\0", "").strip("\n").splitlines()
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _bound(tree: ast.AST) -> Iterator[str]:
    """In any scope."""
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name | ast.alias | syntax.Definition):
            yield from syntax.names_bound(node)


def _unguarded(node: ast.AST) -> Iterator[ast.AST]:
    """Code that asks whether it is in a notebook does so in a `try`, or under an `if`."""
    yield node
    is_guard = isinstance(node, ast.If) and "get_ipython" in ast.unparse(node.test)
    if is_guard and "get_ipython" not in syntax.names_read_at_once(node.test):  # type: ignore[attr-defined]
        return
    guarded = node.body if isinstance(node, ast.Try) and node.handlers else []
    for child in ast.iter_child_nodes(node):
        if child not in guarded:
            yield from _unguarded(child)


def _read(nodes: Iterator[ast.AST]) -> set[str]:
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]


def _names_a_module(tree: ast.AST) -> bool:
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return any(isinstance(text, str) and re.fullmatch(r"\S*\.py", text) for text in texts)


def _loads_mpnb(trees: Iterable[ast.AST]) -> bool:
    """Whether the notebook does so itself before it uses mpnb's magics, and not by autoload."""
    for tree in trees:
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        for call in sorted(calls, key=lambda call: call.lineno):
            match syntax.dotted(call.func):
                case "mpnb", "enable":
                    return not call.keywords
                case "mpnb", "script", "command" | "spawn_safe" | "single_process" | "unload":
                    return False
    return False


def _postpones(futures: list[str]) -> bool:
    return any("annotations" in statement for statement in futures)


def _evaluated_annotations(trees: dict[int, ast.Module], cell: int) -> list[tuple[int, object]]:
    """An error, if a cell before this one has annotations. In one file they would become text."""
    for number, tree in trees.items():
        parts = (
            getattr(node, name, None)
            for node in ast.walk(tree)
            for name in ("annotation", "returns")
        )
        if number < cell and any(parts):
            reason = (
                f"would also change the annotations of cell {number}: move it to the first cell"
            )
            return [(cell, f"in a script, `from __future__ import annotations` {reason}")]
    return []


def assemble(cells: list[Cell], name: str) -> Script:
    script, pieces, futures = Script(), [], list[str]()
    trees: dict[int, ast.Module] = {}
    errors: list[tuple[int, object]] = []
    left_out: list[tuple[int, str]] = []
    for cell in cells:
        if not cell.runs:
            pieces.append(_comment(cell.source) + "\n")
            continue
        try:
            with warnings.catch_warnings(action="ignore"):  # Running the script will give them.
                translation = translate(cell)
                compile(translation.code, "", "exec", dont_inherit=True)
                trees[cell.number] = ast.parse(translation.code)
        except CannotExport as error:
            errors.append((cell.number, error))
        except (SyntaxError, ValueError, RecursionError, tokenize.TokenError) as error:
            text = (getattr(error, "text", None) or "").strip()
            reason = f"{getattr(error, 'msg', error)}{f', in `{text[:80]}`' * bool(text)}"
            errors.append((cell.number, f"it is not valid Python: {reason}"))
        else:
            pieces.append(f"mpnb.script.cell({cell.number})\n{translation.code}".strip() + "\n\n")
            if _postpones(translation.futures) and not _postpones(futures):
                errors += _evaluated_annotations(trees, cell.number)
            futures += translation.futures
            left_out += [(cell.number, magic) for magic in translation.left_out]

    for number, magic in left_out:
        if magic.startswith("%autoreload") and any(map(_names_a_module, trees.values())):
            reason = "and the notebook may write a module: call `importlib.reload` after that"
            errors.append((number, f"`{magic}` needs IPython, {reason}"))
        script.notes.append(
            f"cell {number}: `{magic}` is now a comment, as a script has no use for it"
        )
    bound = {name for tree in trees.values() for name in _bound(tree)}
    for number, tree in trees.items():
        lacking = filter(_SHELLS_NAMES.fullmatch, sorted(_read(_unguarded(tree)) - bound))
        errors += [(number, f"`{name}` exists only in IPython") for name in lacking]
        script.imported.update(_imported(tree), ["mpnb"])
    script.errors = [f"cell {n}: {error}" for n, error in sorted(errors, key=lambda e: e[0])]

    top = [_HEADING.format(name=" ".join(name.splitlines())), "", *dict.fromkeys(futures)]
    top.append("import mpnb")
    if any("display" in _read(ast.walk(tree)) for tree in trees.values()):
        top.append("from IPython.display import display")
    if not _loads_mpnb(trees.values()):
        top += ["", "mpnb.enable()"]
    script.text = "\n".join([*top, "\n", *pieces]).rstrip() + "\n"
    if not script.errors:
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(script.text, "", "exec", dont_inherit=True)
        except SyntaxError as error:
            script.errors.append(f"the cells are not valid Python as one file: {error.msg}")
    return script
