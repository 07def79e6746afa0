"""Run every CUDA test, with the Python and the torch that this machine already has.

Anything else that they need goes into a temporary folder. For a machine with no network, first run
`python run.py gpu --download 3.12` elsewhere, naming its Python, and take `.wheels` along.
"""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PLATFORMS = "manylinux_2_28_x86_64", "manylinux2014_x86_64", "manylinux2010_x86_64"
HAS_GPU = "import torch; raise SystemExit(not torch.cuda.is_available())"


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    own = [line for line in project["dependencies"] if not re.match("anywidget|ipywidgets", line)]
    return [*own, "nvidia-ml-py", "pytest", "pytest-timeout"]


def download(python_version: str) -> int:
    target = [f"--python-version={python_version}", *(f"--platform={name}" for name in PLATFORMS)]
    options = ["--only-binary=:all:", f"--dest={WHEELS}", *target]
    return subprocess.call([*PIP, "download", *options, *requirements()])


def main(arguments: list[str]) -> int | str:
    if arguments[:1] == ["--download"]:
        return download(arguments[1]) if len(arguments) == 2 else __doc__
    source = ["--no-index", f"--find-links={WHEELS}"] if WHEELS.is_dir() else []
    with tempfile.TemporaryDirectory() as folder:
        # A name like this one has mpnb treat them as installed, and not as the user's own files.
        packages = Path(folder, "site-packages")
        if subprocess.call([*PIP, "install", f"--target={packages}", *source, *requirements()]):
            return "The set-up failed."
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, packages]))}
        pytest = [sys.executable, "-m", "pytest", "--verbose", "-m", "cuda", "tests/pytorch"]
        status = subprocess.call([*pytest, *arguments], cwd=ROOT, env=variables)
    if subprocess.call([sys.executable, "-c", HAS_GPU]):
        return "torch finds no CUDA GPU here, so those tests were skipped."
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
