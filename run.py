"""Set up a virtual environment beside this file, then run a demo, tests or the benchmark.

python run.py demo [NAME | --lab]
python run.py test [--quick] [pytest arguments]
python run.py bench [--only WORKLOAD ...]
python run.py stress [--seed N] [pytest arguments]
python run.py matrix [--only ROW ...] [pytest arguments]
python run.py gpu [--download PYTHON_VERSION | pytest arguments]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = Path(os.environ.get("MPNB_VENV", ROOT / ".venv"))
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"  # For this environment only. mpnb itself never chooses a user's torch.

COMMANDS = {
    "demo": ("demo", ["mpnb", "demo"]),
    "test": ("test", ["pytest", "--numprocesses", str(min(4, (os.cpu_count() or 1) + 1))]),
    "bench": ("bench", ["benchmarks"]),
    "stress": ("test", ["pytest", "tests/stress", "--full", "--verbose", "--capture=no"]),
    "matrix": (None, ["scripts.matrix"]),  # It makes environments of its own.
    "gpu": (None, ["scripts.gpu"]),  # It uses the torch that the machine has.
}


def install(extras):
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    stamp, wanted = ENVIRONMENT / f"installed-{extras}", (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", flush=True)
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, TORCH, "--editable", f"{ROOT}[{extras}]"], check=True)
        stamp.write_bytes(wanted)
    # Every worker imports mpnb, and Python may have been told to write no bytecode.
    subprocess.run([PYTHON, "-m", "compileall", "-q", ROOT / "mpnb"], check=True)


def main(name=None, *arguments):
    if sys.version_info < (3, 11):  # noqa: UP036 - this file runs before anything is installed.
        return "mpnb needs Python 3.11 or later."
    if name not in COMMANDS:
        return __doc__
    extras, command = COMMANDS[name]
    try:
        if extras:
            install(extras + ",lab" * ("--lab" in arguments))
    except (subprocess.CalledProcessError, OSError) as error:
        return f"The set-up failed: {error}"
    folder = None if name == "demo" else ROOT
    return subprocess.call(
        [PYTHON if extras else sys.executable, "-m", *command, *arguments], cwd=folder
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
