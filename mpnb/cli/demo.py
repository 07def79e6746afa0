"""`mpnb demo` runs an example notebook in a kernel, or opens the examples in JupyterLab."""

from __future__ import annotations

import argparse
import importlib.util
import re
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from mpnb.cli.reading import Cell, read_cells

# The optional modules that the examples import, with their names on PyPI.
_PACKAGES = {"torch": "torch", "sklearn": "scikit-learn", "matplotlib": "matplotlib"}
_DEFAULT = "digits"


def examples() -> dict[str, Path]:
    """Return the example notebooks by name, without the number that orders them.

    A wheel has them inside the package, and a checkout beside it.
    """
    package = Path(__file__).parent.parent
    folder = package / "examples"
    if not folder.is_dir():
        folder = package.parent / "examples"
    return {re.sub(r"^\d+_", "", path.stem): path for path in sorted(folder.glob("*.ipynb"))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", choices=examples(), help=f"default: {_DEFAULT}, or the first with --lab"
    )
    parser.add_argument(
        "--lab", action="store_true", help="open copies of all the examples in JupyterLab"
    )


def _packages_needed(cells: list[Cell]) -> dict[str, str]:
    """Return the entries of `_PACKAGES` that these cells import."""
    code = "\n".join(cell.source for cell in cells if cell.runs)
    imported = re.findall(r"^(?:import|from) (\w+)", code, flags=re.MULTILINE)
    return {module: package for module, package in _PACKAGES.items() if module in imported}


def _report_missing(modules: dict[str, str]) -> bool:
    """Say how to install the modules that are missing, and return whether any is."""
    missing = [
        package for module, package in modules.items() if not importlib.util.find_spec(module)
    ]
    if missing:
        print(f"mpnb demo needs more packages: pip install {' '.join(missing)}", file=sys.stderr)
    return bool(missing)


def _prose(markdown: str) -> str:
    """Format Markdown for a terminal. A link to a notebook becomes the command that runs it."""
    text = re.sub(r"\[(.+?)\]\(\d+_(\w+)\.ipynb\)", r"\1 (mpnb demo \2)", markdown)
    width = min(shutil.get_terminal_size().columns, 100)
    return "\n".join(textwrap.fill(line, width) for line in text.replace("*", "").splitlines())


def _show(kind: str, content: dict[str, Any]) -> None:
    if kind == "stream":
        print(content["text"], end="", flush=True)
    elif kind in ("execute_result", "display_data"):
        data = content["data"]
        text = "(a plot: see it with --lab)" if "image/png" in data else data.get("text/plain", "")
        print(text, flush=True)


def _execute(cells: list[Cell], folder: Path) -> int:
    from mpnb.cli.kernel import Kernel, plain_traceback  # jupyter_client is slow to import.

    last_wait = Cell(0, "%mpnb wait")
    with Kernel(folder) as kernel:
        for cell in [*cells, last_wait] if any(c.is_background for c in cells) else cells:
            if not cell.runs:
                print(f"\n{_prose(cell.source)}", flush=True)
                continue
            if cell is not last_wait:
                print("\n" + textwrap.indent(cell.source, "  | ", lambda _: True), flush=True)
            reply = kernel.wait(kernel.send(cell.source, _show, cell_id=f"cell-{cell.number}"))
            if not reply or reply["status"] != "ok":
                print(plain_traceback(reply) if reply else "The kernel died.", file=sys.stderr)
                return 1
    return 0


def _open_in_lab(first: Path) -> int:
    """Copy the examples to ./mpnb-examples, and run JupyterLab there."""
    folder = Path("mpnb-examples").resolve()
    folder.mkdir(exist_ok=True)
    for path in examples().values():
        if not (folder / path.name).exists():  # The user may have edited it.
            shutil.copy(path, folder)
    # JupyterLab runs in this process. A parent would take Ctrl-C as its own, and kill JupyterLab
    # while that asks the user to confirm.
    lab = importlib.import_module("jupyterlab.labapp").LabApp
    lab.launch_instance([str(folder / first.name), f"--ServerApp.root_dir={folder}"])
    return 0


def run(arguments: argparse.Namespace) -> int:
    paths = examples()
    if arguments.lab:
        if _report_missing(_PACKAGES | {"jupyterlab": "jupyterlab"}):
            return 2
        return _open_in_lab(paths[arguments.name or next(iter(paths))])
    cells = read_cells(paths[arguments.name or _DEFAULT], "run")
    if _report_missing(_packages_needed(cells)):
        return 2
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return _execute(cells, Path(folder))
