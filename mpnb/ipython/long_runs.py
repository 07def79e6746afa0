"""Carries out `%%background`, `%%checkpoint` and `%%cluster`, for a shell or an exported script."""

from __future__ import annotations

import ast
import linecache
import re
from typing import TYPE_CHECKING

from mpnb.base.host import host
from mpnb.ipython import tracking
from mpnb.ipython.tracking import RunningCell
from mpnb.namespace.cells import record

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

CLUSTER_IN_BACKGROUND = (
    "%%cluster cannot go with %%background. In that cell, write: with mpnb.cluster(address):"
)
_ADDRESS = re.compile(r"\w+://\S+|[\w.-]+:\d+")


def begin_cluster(line: str, running: RunningCell) -> None:
    """Open a cluster's block for the rest of the running cell."""
    __tracebackhide__ = True
    from mpnb.clusters.in_kernel.block import cluster

    bare = line.partition("#")[0].strip()
    if not bare or _ADDRESS.fullmatch(bare):
        block = cluster(bare or None)
    else:
        block = cluster(eval(line.strip(), host.main_namespace))
    block.__enter__()
    running.at_end.append(lambda _: block.__exit__(None, running.error, None))


def begin_checkpoint(line: str, running: RunningCell) -> None:
    """Open a checkpoint for the rest of the running cell."""
    from mpnb.checkpoints import arguments
    from mpnb.checkpoints.block import checkpoint

    block = checkpoint(*arguments.parse(line))
    block.__enter__()
    running.at_end.append(lambda _: block.__exit__(None, running.error, None))


def start_background(
    key: str, line: str, source: str, filename: str, checkpoint_line: str | None
) -> None:
    """Start a background cell whose Python is `source`. `key` says which cell it is."""
    __tracebackhide__ = True
    from mpnb.background import compiling
    from mpnb.background.in_kernel import cells
    from mpnb.checkpoints import arguments

    asked_for = compiling.parse_names(line)
    saving = None if checkpoint_line is None else arguments.parse(checkpoint_line)
    shows_value = host.front_end != "script" and host.limits_output  # Not in a batch job.
    shows_value &= not source.rstrip().endswith(";")
    tree = ast.parse(source, filename)
    code = compiling.compile_cell(tree, filename, shows_value=shows_value)
    tracking.background_cells[:] = [cells]
    record.read_imports(tree)
    cells.start(key, tree, code, asked_for, saving)


def cache_cell(shell: InteractiveShell, body: str, running: RunningCell) -> tuple[str, str]:
    """Return a background cell's body as Python, and a file name under which tracebacks find it."""
    code = body.lstrip("\n")
    # Blank lines take the place of the magics, so that the others keep their numbers.
    before = running.text.rpartition(code.rstrip("\n"))[0] if code.strip() else ""
    source = "\n" * before.lstrip("\n").count("\n") + shell.transform_cell(code)
    number = running.cell.number or 0  # A kernel makes the name from `raw_code` alone.
    name = shell.compile.cache(source, number, raw_code=f"{source}# {number}")
    return source, name


def cache_script_cell(source: str, number: int | None) -> str:
    """Return a file name under which tracebacks find the code of a script's background cell."""
    name = f"<background cell {number}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    return name
