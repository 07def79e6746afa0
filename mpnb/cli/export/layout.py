"""Changes code as text, so that its comments and its strings stay as they are."""

from __future__ import annotations

import ast
import io
import tokenize

Edit = tuple[ast.stmt | ast.expr, str]  # A piece of code, and what takes its place.


def edited(code: str, edits: list[Edit]) -> str:
    """Return the code with each node's text replaced, at the indentation of the node's line."""
    lines = code.encode(errors="surrogatepass").split(b"\n")  # Columns count bytes.
    # The last edit is made first, so that the positions of the others still hold.
    for node, text in sorted(edits, key=lambda e: (e[0].lineno, e[0].col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        margin = before[: len(before) - len(before.lstrip())].decode()
        text = _indented(text, margin).removeprefix(margin)
        lines[first : last + 1] = [before + text.encode(errors="surrogatepass") + after]
    return b"\n".join(lines).decode(errors="surrogatepass")


def _indented(code: str, margin: str = "    ") -> str:
    """Indent the code, except for blank lines and the lines that are inside a string."""
    inside: set[int] = set()
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        inside.update(range(token.start[0] + 1, token.end[0] + 1))
    return "\n".join(
        line if number in inside or not line.strip() else margin + line
        for number, line in enumerate(code.split("\n"), 1)
    )


def block(heading: str, body: str) -> str:
    """Return the body indented under the heading, with a `pass` if it has no statement."""
    filled = body if ast.parse(body).body else f"{body}\npass".strip()
    return f"{heading}\n{_indented(filled)}"
