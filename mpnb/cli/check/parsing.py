"""Turns a cell, magics and all, into a syntax tree whose line numbers are the cell's own."""

import ast
import re
import textwrap
import warnings
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

MPNB_MAGICS = {"spawn_safe", "single_process", "checkpoint", "cluster", "background"}
# Cell magics whose body is Python that runs in the notebook's namespace.
PYTHON_MAGICS = {"time", "timeit", "capture", "prun", "debug", *MPNB_MAGICS}
# In a cell of one line, IPython accepts a magic without its percent sign.
BARE_MAGIC = re.compile(
    r"(pip|uv|conda|mamba|cd|ls|ll|cat|cp|mv|rm|mkdir|env|run|time|timeit|matplotlib|config"
    r"|load_ext|reload_ext|unload_ext|autoreload|history|reset|mpnb) +[^ =(,].*"
)
# A `%time` or `%timeit` with its options. Without it, the line is the statement that is timed.
TIMED_LINE = re.compile(r"(?m)^([ \t]*(?:[\w, ]+= *)?)%time(?:it)? +(?:-[nr] ?\d+ +|-[oq] +)*")
CYTHON_FUNCTION = re.compile(r"(?:def|cpdef) [^(]*?(\w+) *\(")


@dataclass(frozen=True)
class ParsedCell:
    body: list[ast.stmt]
    magics: dict[str, tuple[int, str]]  # For each cell magic: its line and its arguments.


def parse(source: str) -> ParsedCell:
    """Take the cell magics off a cell and parse the rest, or raise `SyntaxError`.

    A body that is not Python, as under `%%bash`, counts as empty.
    """
    lines = textwrap.dedent(source).split("\n")
    magics: dict[str, tuple[int, str]] = {}
    for index, line in enumerate(lines):
        if not line.strip():
            continue
        if not line.lstrip().startswith("%%"):
            break
        name, _, arguments = line.strip()[2:].partition(" ")
        magics[name] = index + 1, arguments
        lines[index] = ""
        if name not in PYTHON_MAGICS:
            lines = [_cython_stub(each) for each in lines] if name == "cython" else []
            break
    with warnings.catch_warnings(action="ignore"):  # Such as for "\d" in a string.
        try:
            return ParsedCell(_parse_ipython("\n".join(lines)), magics)
        except (ValueError, RuntimeError, MemoryError) as error:
            # A null byte, or more nesting or magics than the parsers take.
            raise SyntaxError(str(error) or "too deeply nested") from None


def _cython_stub(line: str) -> str:
    """Return a Python stub if this line of Cython begins a function, or else "".

    A compiled function is as unknown to a worker as any other that a cell defines.
    """
    match = CYTHON_FUNCTION.match(line)
    return f"def {match[1]}(*_): return compiled" if match else ""


def _parse_ipython(source: str) -> list[ast.stmt]:
    """Parse code that may have line magics and shell commands in it."""
    try:
        return ast.parse(source).body
    except SyntaxError:
        pass
    if BARE_MAGIC.fullmatch(source.strip()):
        source = re.sub(r"(?=\S)", "%", source, count=1)
    try:
        return ast.parse(_translate(TIMED_LINE.sub(r"\1", source))).body
    except SyntaxError:  # What is timed may be no statement, or come after other options.
        return ast.parse(_translate(source)).body


def _translate(source: str) -> str:
    """Turn magics into Python as IPython does, but keep each line's number.

    The lines that IPython drops are put back as empty ones.
    """
    transformer = TransformerManager()
    original = [line + "\n" for line in source.split("\n")]
    lines = original
    for clean in transformer.cleanup_transforms:
        lines = clean(lines)
    lines = ["\n"] * (len(original) - len(lines)) + lines
    while True:
        changed, translated = transformer.do_one_token_transform(lines)
        if not changed or translated == lines:
            return "".join(lines)
        joined = len(lines) - len(translated)
        if joined:  # A magic that was continued with backslashes has become one line.
            at = next(index for index, line in enumerate(translated) if line != lines[index])
            translated[at + 1 : at + 1] = ["\n"] * joined
        lines = translated
