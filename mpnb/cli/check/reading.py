"""Takes the code cells out of a notebook file.

Only the fields that hold code are looked at. A notebook whose outputs or metadata would fail
nbformat's validation still opens in Jupyter, so it is checked all the same.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpnb.cli.check.findings import CannotCheck

MAX_MEGABYTES = 200
CELL_TYPES = "code", "markdown", "raw", "heading", "html"


@dataclass(frozen=True)
class Cell:
    number: int
    source: str
    may_fail: bool = False  # Its author shows a failure on purpose.


def read_cells(path: Path) -> list[Cell]:
    notebook = _parse(_read(path))
    version = _field(notebook, "nbformat")
    if version is None:
        raise CannotCheck("not a notebook: it is JSON, but has no nbformat version")
    if version not in (3, 4):
        raise CannotCheck(f"nbformat {version!r:.20} is not supported, only 3 and 4")
    if version == 3:
        cells = [cell for sheet in _list(notebook, "worksheets") for cell in _list(sheet, "cells")]
    else:
        cells = _list(notebook, "cells")
    _require_python(notebook, cells)

    found = []
    for number, cell in enumerate(cells, 1):
        kind, tags = _field(cell, "cell_type"), _field(cell, "metadata", "tags")
        if kind not in CELL_TYPES:  # To pass over it could hide code.
            raise CannotCheck(f"not a valid notebook: cell {number} has cell_type {kind!r:.20}")
        tags = tags if isinstance(tags, list) else []
        if kind == "code" and "skip-execution" not in tags:
            source = _text(cell.get("input" if version == 3 else "source"), number)
            if source.strip():
                found.append(Cell(number, source, may_fail="raises-exception" in tags))
    return found


def _read(path: Path) -> bytes:
    limit = MAX_MEGABYTES * 1_000_000
    try:
        if path.is_dir():
            raise CannotCheck("this folder holds no notebooks")
        with path.open("rb") as file:
            # A pipe has no size to ask for, so the read is bounded too.
            if path.stat().st_size > limit or len(content := file.read(limit + 1)) > limit:
                raise CannotCheck(f"over the limit of {MAX_MEGABYTES} MB: clear its outputs first")
    except OSError as error:
        raise CannotCheck(f"cannot be read: {error.strerror}") from None
    return content


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content)  # Given bytes, it recognises a BOM and UTF-16.
    except UnicodeDecodeError:
        reason = "it is not UTF-8 text"
    except json.JSONDecodeError as error:
        if not content.strip():
            reason = "the file is empty"
        elif re.search(rb"(?m)^<{7} ", content):
            reason = "it holds an unresolved merge conflict"
        elif content.startswith(b"version https://git-lfs"):
            reason = "it is a Git LFS pointer (run `git lfs pull`)"
        else:
            reason = f"it is not valid JSON (line {error.lineno}, column {error.colno})"
    except (ValueError, RecursionError):
        reason = "its JSON is too deeply nested, or has a number that is too long"
    raise CannotCheck(f"not a notebook: {reason}")


def _require_python(notebook: Any, cells: list[Any]) -> None:
    claims = [
        _field(notebook, "metadata", "kernelspec", "language"),
        _field(notebook, "metadata", "language_info", "name"),
        _field(notebook, "metadata", "language"),
    ]
    if notebook["nbformat"] == 3:
        claims += [_field(cell, "language") for cell in cells]
    language = next((each for each in claims if each and isinstance(each, str)), "python")
    if "python" not in language.lower():
        raise CannotCheck(f"this notebook is in {language}, and only Python can be checked")


def _field(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _list(data: Any, key: str) -> list[Any]:
    if not isinstance(found := _field(data, key), list):
        raise CannotCheck(f"not a valid notebook: it has no list of {key}")
    return found


def _text(source: Any, number: int) -> str:
    lines = source if isinstance(source, list) else ["" if source is None else source]
    if not all(isinstance(line, str) for line in lines):
        raise CannotCheck(f"not a valid notebook: the source of cell {number} is not text")
    return re.sub(r"\r\n?", "\n", "".join(lines)).removeprefix("\ufeff")
