"""Run the conformance notebooks on every version that mpnb supports.

python run.py matrix [--only ROW ...] [pytest arguments]

Each row is a conda-forge environment, kept in `.matrix/` or in MPNB_MATRIX, into which this
checkout is installed afresh. It needs micromamba, and Wine for the `wine` row.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("MPNB_MATRIX", ROOT / ".matrix")).resolve()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
# Dask needs later releases than the `oldest` row pins, so the one notebook that uses it is skipped.
TEST_TOOLS = [tool for tool in PROJECT["optional-dependencies"]["test"] if tool != "distributed"]
NOT_BUILT_FOR = {"3.15": ["h5py"]}  # The cases that need these are skipped.


def oldest(requirements: list[str]) -> list[str]:
    return [requirement.replace(">=", "==") for requirement in requirements]


@dataclass
class Row:
    python: str
    torch: str | None
    pins: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    windows: bool = False


OLDEST_TORCH = PROJECT["optional-dependencies"]["torch"][0].partition(">=")[2]
NO_METHOD = {"MPNB_TEST_METHODS": "default"}
PATIENT = {"MPNB_TEST_TIMEOUT": "300", "PYTEST_TIMEOUT": "600"}
ROWS = {
    "oldest": Row("3.11", OLDEST_TORCH, oldest(PROJECT["dependencies"]), {"MPNB_TEST_WARM": "off"}),
    "terminal": Row("3.11", "2.13", variables={"MPNB_TEST_SHELL": "terminal"}),
    "3.12": Row("3.12", "2.13", ["ipykernel==6.*"], {"MPNB_TEST_WARM": "reused"}),
    "3.13": Row("3.13", "2.14", variables={"MPNB_TEST_WARM": "template"}),
    "3.14": Row("3.14", "2.10", variables=NO_METHOD),
    "3.15": Row("3.15", None, variables=NO_METHOD),
    # Later builds of these two need a library that Wine 8 lacks.
    "wine": Row(
        "3.11", "2.13", ["pydantic==2.6.*", "jsonschema<4.18"], variables=PATIENT, windows=True
    ),
}

WINE = {
    "WINEPREFIX": str(HOME / "wine"),
    "WINEDEBUG": "-all",
    # No installers for .NET and HTML, and no debugger. Wine's own C runtime is too poor for NumPy.
    "WINEDLLOVERRIDES": "mscoree=;mshtml=;winemenubuilder.exe=;winedbg.exe=;ucrtbase=n,b",
    "KMP_AFFINITY": "disabled",  # OpenMP would ask about NUMA nodes, and abort.
}


def run(*command: object, **variables: str) -> None:
    subprocess.run([str(part) for part in command], check=True, env=os.environ | variables)


def create(prefix: Path, *packages: str) -> None:
    if not (prefix / "complete").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        channel = "--override-channels", "--channel", "conda-forge"
        run("micromamba", "create", "--yes", "--quiet", *channel, "--prefix", prefix, *packages)
        (prefix / "complete").touch()


def install(row: Row, *arguments: object) -> None:
    create(HOME / "uv", "uv")
    uv = HOME / "uv/bin/uv", "pip", "install", "--quiet", "--no-python-downloads"
    tools = [tool for tool in TEST_TOOLS if tool not in NOT_BUILT_FOR.get(row.python, ())]
    run(*uv, *arguments, *row.pins, *tools, "--reinstall-package", "mpnb", ROOT)


def prepare_linux(row: Row) -> list[str]:
    prefix = HOME / f"python{row.python}-torch{row.torch}{'-pinned' * bool(row.pins)}"
    create(prefix, f"python={row.python}", *[f"pytorch={row.torch}=cpu*"] * bool(row.torch))
    python = prefix / "bin/python"
    install(row, "--compile-bytecode", "--python", python)
    return [str(python)]


def prepare_windows(row: Row) -> list[str]:
    prefix = HOME / f"windows{row.python}"
    create(prefix, "--platform", "win-64", f"python={row.python}")
    for for_linux in "bin", "lib":  # Wine ignores case, so `lib` would hide `Lib`.
        shutil.rmtree(prefix / for_linux, ignore_errors=True)
    packages = prefix / "Lib/site-packages"
    target = "--python-platform", "windows", "--python-version", row.python, "--target", packages
    install(row, *target, f"torch=={row.torch}.*")
    if sys.version.startswith(f"{row.python}."):  # Bytecode is portable, and Wine is slow.
        compile_all = [sys.executable, "-m", "compileall", "-qq", "-j0", str(prefix / "Lib")]
        subprocess.run(compile_all, check=False)
    if not Path(WINE["WINEPREFIX"]).exists():
        run("wine", "winecfg", "-v", "win10", **WINE)
        run("wineserver", "--wait", **WINE)
    return ["wine", str(prefix / "python.exe")]


def test(row: Row, arguments: list[str]) -> bool:
    python = prepare_windows(row) if row.windows else prepare_linux(row)
    variables = os.environ | {"MPNB_TEST_METHODS": "spawn"} | row.variables
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each kernel would compile torch again.
    # One process serves all of Wine, and two notebooks at once would overrun their own time limits.
    jobs = 0 if row.windows else min(4, os.cpu_count() or 1)
    command = [*python, "-m", "pytest", "-q", f"-n{jobs}", "tests/test_conformance.py", *arguments]
    if not row.windows:
        return subprocess.call(command, cwd=ROOT, env=variables) == 0
    # Under Wine, Python starts only if its standard streams are pipes or terminals.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as relay:
        pipes = {"input": b"", "stdout": relay.stdin, "stderr": relay.stdin}
        try:
            return not subprocess.run(command, cwd=ROOT, env=variables | WINE, **pipes).returncode
        finally:
            # A process whose parent was killed while creating it never runs, and never ends.
            subprocess.run(["wineserver", "--kill"], env=variables | WINE)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    options, arguments = parser.parse_known_args()
    outcomes = {}
    for name in options.only:
        print(f"\n== {name}", flush=True)
        began = time.monotonic()
        try:
            outcome = "passed" if test(ROWS[name], arguments) else "FAILED"
        except (subprocess.CalledProcessError, OSError) as error:
            outcome = f"COULD NOT BE SET UP: {error}"
        outcomes[name] = outcome, time.monotonic() - began
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name:<10}{seconds:5.0f} s  {outcome}")
    return int(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
