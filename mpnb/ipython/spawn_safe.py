"""Parses the arguments of `%%spawn_safe`, and writes and removes its modules.

`mpnb.spawn_safe` makes a module's text, and runs the module in workers.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import keyword
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from IPython.core.error import UsageError

from mpnb.base import journal
from mpnb.ipython.tracking import RunningCell
from mpnb.namespace import syntax
from mpnb.namespace.cells import record, running_cell_frame
from mpnb.spawn_safe import cell_modules, replay
from mpnb.spawn_safe.cell_modules import CellModule
from mpnb.spawn_safe.module_text import module_text
from mpnb.state.modules import setups
from mpnb.system.janitor import janitor

if TYPE_CHECKING:
    import ast


_USAGE = "%%spawn_safe [NAME] [--setup]"
# For each name that was made up for an unnamed cell: that cell's id and text. It is never cleared.
_made_up: dict[str, tuple[str | None, str]] = {}


def parse(line: str) -> tuple[str | None, bool]:
    """Return the module's name, if one is given, and whether `--setup` is."""
    words = line.partition("#")[0].split()
    names = [word for word in words if word != "--setup"]
    if unknown := [word for word in names if word.startswith("-")]:
        raise UsageError(f"{unknown[0]} is not an option of {_USAGE}")
    if len(names) > 1:
        raise UsageError(f"A cell makes one module, so it takes one name: {_USAGE}")
    if names and (not names[0].isidentifier() or keyword.iskeyword(names[0])):
        raise UsageError(f"{names[0]!r} cannot be a module's name. Use letters, digits and _.")
    return (names[0] if names else None), "--setup" in words


def _hides_a_module(name: str) -> bool:
    if name in cell_modules.modules:
        return False
    importlib.invalidate_caches()
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    return name in sys.modules or name in sys.stdlib_module_names or bool(spec and spec.origin)


def _name_for(running: RunningCell) -> str:
    """Choose the module name for an unnamed cell.

    A cell that is run again, edited or not, replaces its own module. It is known by its text or its
    id. Without ids, it is known by defining all that the earlier cell did.
    """
    defined = _defined_in(running.cell.statements())
    for name, (cell_id, text) in _made_up.items():
        if module := cell_modules.modules.get(name):
            same_cell = text == running.text or (cell_id and cell_id == running.cell_id)
            earlier = _defined_in(module.cell.statements())
            have_ids = cell_id and running.cell_id
            if same_cell or (earlier and earlier <= defined and not have_ids):
                return name
    name = f"cell_{running.cell.number}"
    while name in _made_up or _hides_a_module(name):
        name += "_"
    return name


def _defined_in(statements: list[ast.stmt]) -> set[str]:
    """Return the names that the statements bind, other than by importing."""
    return set().union(
        *(syntax.names_bound(n) for n in statements if not isinstance(n, syntax.Import))
    )


def _write_draft(running: RunningCell, name: str) -> Path:
    """Write the module's text to a draft file, and return its path.

    This is done before the cell runs too, so that a full disk stops it before it has done anything.
    """
    try:
        draft = Path(janitor.folder(), f"{name}.draft")
        draft.write_text(module_text(running.cell), encoding="utf-8")
    except OSError as error:
        folder = tempfile.tempdir or "a temporary folder"
        raise UsageError(
            f"%%spawn_safe cannot write to {folder}: {error.strerror or error}. "
            "Free some space there, or set tempfile.tempdir to another folder."
        ) from None
    return draft


def begin(line: str, running: RunningCell) -> None:
    """Start a `%%spawn_safe` cell. Its module is installed when the cell ends, if it succeeds."""
    given, setup = parse(line)
    if given and _hides_a_module(given):
        raise UsageError(
            f"%%spawn_safe {given} would hide the real module `{given}`. Choose another name."
        )
    name = given or _name_for(running)
    frame = running_cell_frame()
    assert frame
    draft = _write_draft(running, name)
    module = CellModule(name, str(draft.with_suffix(".py")), setup, running.cell, frame.f_code)
    cell_modules.unfinished.append(module)
    record.revision += 1
    earlier = setups.effects.pop(name, None)
    if setup:
        setups.effects[name] = setups.Effects()

    def end(succeeded: bool) -> None:
        if setup:
            setups.effects[name].end()
        if not succeeded:
            setups.effects.pop(name, None)
            if earlier:
                setups.effects[name] = earlier
        cell_modules.unfinished.remove(module)
        record.revision += 1
        try:
            if succeeded:
                _install(module, _write_draft(running, name))
                if not given:
                    _made_up[name] = running.cell_id, running.text
            elif old := cell_modules.modules.get(name):
                old.pinned = module.replaced(old.names) | old.pinned
                replay.publish(name, old.file, old.names, old.pinned)
        except (UsageError, OSError) as error:
            journal.say(f"{error} The cell ran, but its module was not written.")
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    running.at_end.append(end)


def _install(module: CellModule, draft: Path) -> None:
    """Put a finished module in place of any earlier one, and make it importable."""
    os.replace(draft, module.file)
    shutil.rmtree(draft.parent / "__pycache__", ignore_errors=True)
    module.finish()
    cell_modules.modules.pop(module.name, None)  # So that it moves to the end, as the newest.
    cell_modules.modules[module.name] = module
    replay.publish(module.name, module.file, module.names, {})
    if str(draft.parent) not in sys.path:
        sys.path.append(str(draft.parent))


def remove_all() -> None:
    """Remove every `%%spawn_safe` module, with its folder and that folder's place in `sys.path`."""
    folders = {os.path.dirname(module.file) for module in cell_modules.modules.values()}
    for name in list(cell_modules.modules):
        cell_modules.remove(name)
    setups.effects.clear()
    sys.path[:] = [folder for folder in sys.path if folder not in folders]
    janitor.remove_folder()
