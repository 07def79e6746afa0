"""Joins a notebook's cells into one script, and finds what would not work in one file."""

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

_IPYTHON_NAMES = re.compile(r"get_ipython|In|Out|_{1,3}|_i{1,3}|_i?\d+|_[iod]h|_exit_code")
# The functions of `mpnb.script` that leave something to do after the last cell.
_LONG_RUNS = "background", "checkpoint", "cluster"
_NEED_MPNB = "command", "spawn_safe", "single_process", "unload", *_LONG_RUNS
_HEADING = """\
# Written by `mpnb export`. Run it with python; it needs no main guard.
#
# From {name}"""


@dataclass
class Script:
    text: str = ""
    errors: list[str] = field(default_factory=list)  # If there are any, nothing is written.
    notes: list[str] = field(default_factory=list)  # About the magics that became comments.
    imported: set[str] = field(default_factory=set)  # Packages that the file's name must not hide.


def _comment(text: str) -> str:
    lines = text.replace("\0", "").strip("\n").splitlines()
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _names_bound(tree: ast.AST) -> Iterator[str]:
    """Yield the names that the code binds, in any scope."""
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name | ast.alias | syntax.Definition):
            yield from syntax.names_bound(node)


def _tests_for_ipython(test: ast.expr) -> bool:
    """Whether a condition mentions `get_ipython` without reading it, as in a string."""
    is_mentioned = "get_ipython" in ast.unparse(test)
    return is_mentioned and "get_ipython" not in syntax.names_read_at_once(test)


def _unguarded(node: ast.AST) -> Iterator[ast.AST]:
    """Walk the tree, but skip the code that may be asking whether it is in a notebook.

    Such code is in the body of a `try` that has handlers, or under an `if` that tests for IPython.
    """
    yield node
    if isinstance(node, ast.If) and _tests_for_ipython(node.test):
        return
    guarded = node.body if isinstance(node, ast.Try) and node.handlers else []
    for child in ast.iter_child_nodes(node):
        if child not in guarded:
            yield from _unguarded(child)


def _names_read(nodes: Iterator[ast.AST]) -> set[str]:
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _packages_imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]


def _names_a_module(tree: ast.AST) -> bool:
    """Whether the code has a string that looks like the name of a `.py` file."""
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return any(isinstance(text, str) and re.fullmatch(r"\S*\.py", text) for text in texts)


def _loads_mpnb(trees: Iterable[ast.AST]) -> bool:
    """Whether the notebook loads mpnb before it uses mpnb's magics or settings.

    One that does not is relying on `mpnb autoload`, or does not use mpnb yet.
    """
    for tree in trees:
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        for call in sorted(calls, key=lambda call: call.lineno):
            match syntax.dotted(call.func):
                case "mpnb", "enable":
                    return not call.keywords
                case "mpnb", "script", name if name in _NEED_MPNB:
                    return False
    return False


def _has_long_run(tree: ast.AST) -> bool:
    called = {syntax.dotted(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return any(("mpnb", "script", name) in called for name in _LONG_RUNS)


def _postpones_annotations(futures: list[str]) -> bool:
    return any("annotations" in statement for statement in futures)


def _evaluated_annotations(trees: dict[int, ast.Module], cell: int) -> list[tuple[int, object]]:
    """Return an error if a cell before this one has annotations.

    This cell has `from __future__ import annotations`, which in one file would turn those into
    text.
    """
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


def _describe_invalid(error: Exception) -> str:
    reason = str(getattr(error, "msg", error))
    if text := (getattr(error, "text", None) or "").strip():
        reason += f", in `{text[:80]}`"
    return f"it is not valid Python: {reason}"


def _header(name: str, futures: list[str], trees: dict[int, ast.Module], loads: bool) -> list[str]:
    """Return the lines that come before the first cell. `loads` is whether a cell loads mpnb."""
    lines = [_HEADING.format(name=" ".join(name.splitlines())), "", *dict.fromkeys(futures)]
    lines.append("import mpnb")
    if any("display" in _names_read(ast.walk(tree)) for tree in trees.values()):
        lines.append("from IPython.display import display")
    if not loads:
        lines += ["", "mpnb.enable()"]
    return lines


def assemble(cells: list[Cell], name: str) -> Script:
    """Make a script of the cells of the notebook called `name`, and collect all its errors."""
    script = Script()
    pieces: list[str] = []
    futures: list[str] = []
    trees: dict[int, ast.Module] = {}
    background: dict[int, list[ast.stmt]] = {}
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
            errors.append((cell.number, _describe_invalid(error)))
        else:
            pieces.append(f"mpnb.script.cell({cell.number})\n{translation.code}".strip() + "\n\n")
            if _postpones_annotations(translation.futures) and not _postpones_annotations(futures):
                errors += _evaluated_annotations(trees, cell.number)
            futures += translation.futures
            left_out += [(cell.number, magic) for magic in translation.left_out]
            background[cell.number] = translation.background

    loads = _loads_mpnb(trees.values())
    if any(map(_has_long_run, trees.values())):
        pieces.append("mpnb.script.end()")
    for number, statements in background.items():  # What follows holds for their code too.
        trees[number].body += statements
    for number, magic in left_out:
        if magic.startswith("%autoreload") and any(map(_names_a_module, trees.values())):
            reason = "and the notebook may write a module: call `importlib.reload` after that"
            errors.append((number, f"`{magic}` needs IPython, {reason}"))
        script.notes.append(
            f"cell {number}: `{magic}` is now a comment, as a script has no use for it"
        )
    bound = {name for tree in trees.values() for name in _names_bound(tree)}
    for number, tree in trees.items():
        undefined = _names_read(_unguarded(tree)) - bound
        lacking = filter(_IPYTHON_NAMES.fullmatch, sorted(undefined))
        errors += [(number, f"`{name}` exists only in IPython") for name in lacking]
        script.imported.update(_packages_imported(tree), ["mpnb"])
    script.errors = [f"cell {n}: {error}" for n, error in sorted(errors, key=lambda e: e[0])]

    script.text = "\n".join([*_header(name, futures, trees, loads), "\n", *pieces]).rstrip() + "\n"
    if not script.errors:
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(script.text, "", "exec", dont_inherit=True)
        except SyntaxError as error:
            script.errors.append(f"the cells are not valid Python as one file: {error.msg}")
    return script
