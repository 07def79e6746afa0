"""Takes the cells out of a notebook file, for `check`, `demo`, `run` and `export`.

nbformat is given only the fields that hold a cell's text. A notebook whose outputs or metadata
would fail its validation still opens in Jupyter, so it is read all the same.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_MEGABYTES = 200
CELL_TYPES = "code", "markdown", "raw", "heading", "html"


class CannotRead(Exception):
    """The file cannot be used. The message is one line, and follows the path."""


@dataclass(frozen=True)
class Cell:
    number: int
    source: str
    may_fail: bool = False  # Its author shows a failure on purpose.
    runs: bool = True  # Not if it is text, or is tagged to be left out.

    @property
    def is_background(self) -> bool:
        """Whether `%%background` is among the cell magics that it begins with."""
        return self.runs and bool(re.match(r"\s*(%%.*\n\s*)*%%background\b", self.source))


def read_cells(path: Path, purpose: str) -> list[Cell]:
    """Return the cells that are not empty, numbered by their position in the file.

    `purpose` ends the sentence "only Python can be", in the error for another language.
    """
    notebook = _parse(_read(path))
    version = _field(notebook, "nbformat")
    if version is None:
        raise CannotRead("not a notebook: it is JSON, but has no nbformat version")
    if version not in (3, 4):
        raise CannotRead(f"nbformat {version!r:.20} is not supported, only 3 and 4")
    if version == 3:
        cells = [cell for sheet in _list(notebook, "worksheets") for cell in _list(sheet, "cells")]
    else:
        cells = _list(notebook, "cells")
    language = _language(notebook, cells)
    if "python" not in language.lower():
        raise CannotRead(f"this notebook is in {language}, and only Python can be {purpose}")

    bare = [_bare(cell, number, version) for number, cell in enumerate(cells, 1)]
    found = []
    for number, cell in enumerate(_as_version_4(bare, version), 1):
        source = re.sub(r"\r\n?", "\n", cell.source).removeprefix("\ufeff")
        if source.strip():
            may_fail = "raises-exception" in cell.metadata.tags
            found.append(Cell(number, source, may_fail, _runs(cell)))
    return found


def _runs(cell: Any) -> bool:
    return cell["cell_type"] == "code" and "skip-execution" not in cell["metadata"]["tags"]


def _bare(cell: Any, number: int, version: int) -> dict[str, object]:
    """Return the cell without the fields that nbformat need not see and could trip over."""
    kind, tags = _field(cell, "cell_type"), _field(cell, "metadata", "tags")
    if kind not in CELL_TYPES:  # To pass over it could hide code.
        raise CannotRead(f"not a valid notebook: cell {number} has cell_type {kind!r:.20}")
    tags = [tag for tag in tags if isinstance(tag, str)] if isinstance(tags, list) else []
    level = cell["level"] if cell.get("level") in range(1, 7) else 1
    bare = {"cell_type": kind, "metadata": {"tags": tags}, "outputs": [], "level": int(level)}
    key = "input" if (version, kind) == (3, "code") else "source"
    source = "" if cell.get(key) is None else cell[key]
    lines = source if type(source) is list else [source]
    if not all(isinstance(line, str) for line in lines):
        if _runs(bare):
            raise CannotRead(f"not a valid notebook: the source of cell {number} is not text")
        source = ""
    return bare | {key: source}


def _as_version_4(cells: list[dict[str, object]], version: int) -> list[Any]:
    """Convert the cells to those of nbformat 4.

    `nbformat.reads` and `nbformat.convert` would validate, so this takes only their other steps.
    """
    from nbformat import v3, v4  # It is slow to import.
    from nbformat.v4.convert import upgrade_cell

    if version == 4:
        return list(v4.to_notebook_json({"cells": cells, "metadata": {}}).cells)
    [sheet] = v3.to_notebook_json({"worksheets": [{"cells": cells}], "metadata": {}}).worksheets
    return list(map(upgrade_cell, sheet.cells))


def _read(path: Path) -> bytes:
    limit = MAX_MEGABYTES * 1_000_000
    try:
        if path.is_dir():
            raise CannotRead("this is a folder, not a notebook")
        with path.open("rb") as file:
            # A pipe has no size to ask for, so the read is bounded too.
            if path.stat().st_size > limit or len(content := file.read(limit + 1)) > limit:
                raise CannotRead(f"over the limit of {MAX_MEGABYTES} MB: clear its outputs first")
    except OSError as error:
        raise CannotRead(f"cannot be read: {error.strerror}") from None
    return content


def _parse(content: bytes) -> object:
    """Parse the file as JSON, or raise `CannotRead` with the likely reason."""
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
    raise CannotRead(f"not a notebook: {reason}")


def _language(notebook: Any, cells: list[object]) -> str:
    """Return the first language that the notebook names, or else "python"."""
    claims = [
        _field(notebook, "metadata", "kernelspec", "language"),
        _field(notebook, "metadata", "language_info", "name"),
        _field(notebook, "metadata", "language"),
    ]
    if notebook["nbformat"] == 3:
        claims += [_field(cell, "language") for cell in cells]
    return next((each for each in claims if each and isinstance(each, str)), "python")


def _field(data: object, *keys: str) -> object:
    """Look up nested keys in JSON of any shape. Return None if one is missing."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _list(data: object, key: str) -> list[Any]:
    found = _field(data, key)
    if not isinstance(found, list):
        raise CannotRead(f"not a valid notebook: it has no list of {key}")
    return found
