"""`mpnb demo`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_NEEDED = {"torch": "torch", "sklearn": "scikit-learn", "matplotlib": "matplotlib"}
_DEFAULT = "digits"


def examples() -> dict[str, Path]:
    """By name, without the number that orders them. A wheel has them inside the package."""
    package = Path(__file__).parent
    folder = (
        package / "examples" if (package / "examples").is_dir() else package.parent / "examples"
    )
    return {re.sub(r"^\d+_", "", path.stem): path for path in sorted(folder.glob("*.ipynb"))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", default=_DEFAULT, choices=examples(), help=f"default: {_DEFAULT}"
    )
    parser.add_argument(
        "--lab", action="store_true", help="open copies of all the examples in JupyterLab"
    )


def _lacking(modules: dict[str, str]) -> bool:
    missing = [
        package for module, package in modules.items() if not importlib.util.find_spec(module)
    ]
    if missing:
        print(f"mpnb demo needs more packages: pip install {' '.join(missing)}", file=sys.stderr)
    return bool(missing)


def _show(message: dict[str, Any]) -> None:
    content = message["content"]
    if message["msg_type"] == "stream":
        print(content["text"], end="", flush=True)
    elif message["msg_type"] in ("execute_result", "display_data"):
        print(content["data"].get("text/plain", ""), flush=True)
    elif message["msg_type"] == "error":
        print(re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"])), file=sys.stderr)


def _execute(path: Path, folder: str) -> int:
    from jupyter_client.kernelspec import KernelSpec
    from jupyter_client.manager import KernelManager

    manager = KernelManager()
    # This interpreter, whatever a kernel called python3 may point at.
    manager._kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )
    manager.start_kernel(cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        for cell in json.loads(path.read_bytes())["cells"]:
            source = "".join(cell["source"])
            if cell["cell_type"] == "code":
                reply = client.execute_interactive(
                    source, allow_stdin=False, output_hook=_show, timeout=900
                )
                if reply["content"]["status"] != "ok":
                    return 1
            elif source.startswith("#"):
                print(f"\n{source.splitlines()[0]}", flush=True)
        return 0
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def _open_in_lab() -> int:
    folder = Path("mpnb-examples")
    folder.mkdir(exist_ok=True)
    for path in examples().values():
        if not (folder / path.name).exists():  # The user may have edited it.
            shutil.copy(path, folder)
    first = next(iter(examples().values())).name
    return subprocess.call([sys.executable, "-m", "jupyterlab", first], cwd=folder)


def run(arguments: argparse.Namespace) -> int:
    if _lacking(_NEEDED | ({"jupyterlab": "jupyterlab"} if arguments.lab else {})):
        return 2
    if arguments.lab:
        return _open_in_lab()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return _execute(examples()[arguments.name], folder)
