"""For exported scripts: IPython's common magics. Each takes the text that followed the magic."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from time import perf_counter, process_time
from timeit import Timer
from typing import Any

from mpnb.output.in_kernel.pump import pump

INLINE_BACKEND = "module://matplotlib_inline.backend_inline"
IN_A_PAGE = {"", "inline", "notebook", "nbagg", "widget", "ipympl"}
_WINDOWS = {"qt": "qtagg", "qt5": "qt5agg", "qt6": "qtagg", "tk": "tkagg", "osx": "macosx"}
_earlier_folders: list[str] = []


def _expand(text: str) -> str:
    """`{expression}` and `$name` as the magic's caller sees them. As in IPython, all or none."""
    if "{" not in text and "}" not in text and "$" not in text:
        return text
    from IPython.utils.text import DollarFormatter

    caller = sys._getframe(2)
    try:
        return str(DollarFormatter().vformat(text, [], {**caller.f_globals, **caller.f_locals}))
    except Exception:
        return text


def _path(text: str) -> str:
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    elif sys.platform != "win32":
        text = re.sub(r"\\(.)", r"\1", text)
    return os.path.expanduser(text)


def _run(command: str, **options: Any) -> subprocess.CompletedProcess[Any]:
    sys.stdout.flush()
    sys.stderr.flush()
    own_shell = None if sys.platform == "win32" else os.environ.get("SHELL")
    return subprocess.run(command, shell=True, executable=own_shell, **options)


def _read(command: str) -> subprocess.CompletedProcess[str]:
    return _run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")


def system(command: str) -> int:
    if sys.stdout is sys.__stdout__:
        return _run(command).returncode
    done = _read(command)  # As under `%%capture`.
    print(done.stdout, end="")
    return done.returncode


def shell(command: str) -> None:
    """`!command`. As in a notebook, its failure is not an error."""
    system(_expand(command))


def shell_output(command: str) -> Any:
    """`lines = !command`"""
    from IPython.utils.text import SList

    return SList(_read(_expand(command)).stdout.splitlines())


def pip(arguments: str) -> None:
    """`%pip`"""
    system(f'"{sys.executable}" -m pip {_expand(arguments)}')


def run_with(program: str, body: str) -> None:
    """`%%bash` and `%%sh`"""
    sys.stdout.flush()
    subprocess.run([program], input=body.encode(), check=True)


def cd(folder: str = "", *, quiet: bool = False) -> None:
    """`%cd`. Unlike IPython's, it raises if there is no such folder."""
    folder, here = _path(_expand(folder) or "~"), os.getcwd()
    os.chdir(_earlier_folders[-1] if folder == "-" and _earlier_folders else folder)
    _earlier_folders[:] = [here]
    if not quiet:
        print(os.getcwd())


def env(line: str = "") -> Any:
    """`%env NAME=VALUE` and `%env NAME VALUE` set it. `%env NAME` returns it."""
    line = _expand(line).strip()
    name, separator, value = line.partition("=" if "=" in line else " ")
    if not separator:
        return os.environ[name] if name else dict(os.environ)
    os.environ[name.strip()] = value.strip()
    print(f"env: {name.strip()}={value.strip()}")
    return None


def writefile(file: str, text: str, *, append: bool = False) -> None:
    """`%%writefile`"""
    file = _path(_expand(file))
    doing = "Writing" if not os.path.exists(file) else "Appending to" if append else "Overwriting"
    print(doing, file)
    with open(file, "a" if append else "w", encoding="utf-8") as opened:
        opened.write(text)


def matplotlib(backend: str = "") -> None:
    """`%matplotlib`. A figure that would appear in the page is closed instead."""
    import matplotlib

    backend = backend.lower()
    matplotlib.use(INLINE_BACKEND if backend in IN_A_PAGE else _WINDOWS.get(backend, backend))
    matplotlib.interactive(True)


@contextlib.contextmanager
def time() -> Iterator[None]:
    """`%time` and `%%time`"""
    wall, cpu = perf_counter(), process_time()
    yield
    print(f"CPU times: total: {process_time() - cpu:.3g} s")
    print(f"Wall time: {perf_counter() - wall:.3g} s")


def timeit(statement: str, setup: str = "pass", *, number: int = 0, repeat: int = 7) -> None:
    """`%timeit` and `%%timeit`"""
    caller = sys._getframe(1)
    at_top = caller.f_locals is caller.f_globals
    names = caller.f_globals if at_top else {**caller.f_globals, **caller.f_locals}
    timer = Timer(statement, setup, globals=names)
    number = number or timer.autorange()[0]
    mean = sum(timer.repeat(repeat, number)) / repeat / number
    print(f"{mean:.3g} s per loop (mean of {repeat} runs, {number:,} loops each)")


@contextlib.contextmanager
def capture(*, stdout: bool = True, stderr: bool = True) -> Iterator[Any]:
    """`%%capture`"""
    from IPython.utils.capture import capture_output

    with capture_output(stdout, stderr, display=False) as captured:
        yield captured
        pump.before_cell_ends()
