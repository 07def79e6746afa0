"""Provides IPython's common magics to exported scripts. Each takes the text after the magic."""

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
# The arguments of `%matplotlib` that draw in the notebook's page.
IN_PAGE_BACKENDS = {"", "inline", "notebook", "nbagg", "widget", "ipympl"}
# IPython's names for the backends that open a window, with matplotlib's own.
_GUI_BACKENDS = {"qt": "qtagg", "qt5": "qt5agg", "qt6": "qtagg", "tk": "tkagg", "osx": "macosx"}
# Where `%cd -` goes back to, as the only item. Each `cd` replaces it, and nothing clears it.
_previous_folder: list[str] = []


def expand(text: str) -> str:
    """Fill in `{expression}` and `$name` from the variables of the magic's caller.

    As in IPython, if one fails then none is filled in. A magic must call this directly, since the
    caller is found by counting frames.
    """
    if "{" not in text and "}" not in text and "$" not in text:
        return text
    from IPython.utils.text import DollarFormatter

    caller = sys._getframe(2)
    try:
        return str(DollarFormatter().vformat(text, [], {**caller.f_globals, **caller.f_locals}))
    except Exception:
        return text


def _path(text: str) -> str:
    """Take the quotes or the escapes off a path, and expand `~`."""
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


def _run_captured(command: str) -> subprocess.CompletedProcess[str]:
    return _run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")


def system(command: str) -> int:
    """Run a shell command with its output going to `sys.stdout`, and return its exit status."""
    if sys.stdout is sys.__stdout__:
        return _run(command).returncode
    done = _run_captured(command)  # `sys.stdout` has been replaced, as it is under `%%capture`.
    print(done.stdout, end="")
    return done.returncode


def shell(command: str) -> None:
    """Run `!command`. As in a notebook, its failure is not an error."""
    system(expand(command))


def shell_output(command: str) -> object:
    """Run a command and return its lines of output, as `lines = !command` does."""
    from IPython.utils.text import SList

    return SList(_run_captured(expand(command)).stdout.splitlines())


def pip(arguments: str) -> None:
    """Run this interpreter's pip, as `%pip` does."""
    system(f'"{sys.executable}" -m pip {expand(arguments)}')


def run_with(program: str, body: str) -> None:
    """Give the body to a program as its input, as `%%bash` and `%%sh` do. Raise if it fails."""
    sys.stdout.flush()
    subprocess.run([program], input=body.encode(), check=True)


def cd(folder: str = "", *, quiet: bool = False) -> None:
    """Change the working folder. Unlike IPython's `%cd`, this raises if there is no such folder."""
    folder, here = _path(expand(folder) or "~"), os.getcwd()
    os.chdir(_previous_folder[-1] if folder == "-" and _previous_folder else folder)
    _previous_folder[:] = [here]
    if not quiet:
        print(os.getcwd())


def env(line: str = "") -> object:
    """Set or return environment variables, as `%env` does.

    `NAME=VALUE` and `NAME VALUE` set one, `NAME` returns it, and an empty line returns them all.
    """
    line = expand(line).strip()
    name, separator, value = line.partition("=" if "=" in line else " ")
    if not separator:
        return os.environ[name] if name else dict(os.environ)
    os.environ[name.strip()] = value.strip()
    print(f"env: {name.strip()}={value.strip()}")
    return None


def writefile(file: str, text: str, *, append: bool = False) -> None:
    """Write the text to a file, as `%%writefile` does."""
    file = _path(expand(file))
    if os.path.exists(file):
        print("Appending to" if append else "Overwriting", file)
    else:
        print("Writing", file)
    with open(file, "a" if append else "w", encoding="utf-8") as opened:
        opened.write(text)


def matplotlib(backend: str = "") -> None:
    """Choose a backend, as `%matplotlib` does. A figure meant for the page is closed instead."""
    import matplotlib

    backend = backend.lower()
    matplotlib.use(
        INLINE_BACKEND if backend in IN_PAGE_BACKENDS else _GUI_BACKENDS.get(backend, backend)
    )
    matplotlib.interactive(True)


@contextlib.contextmanager
def time() -> Iterator[None]:
    """Print how long the block took, as `%time` and `%%time` do."""
    wall, cpu = perf_counter(), process_time()
    yield
    print(f"CPU times: total: {process_time() - cpu:.3g} s")
    print(f"Wall time: {perf_counter() - wall:.3g} s")


def timeit(statement: str, setup: str = "pass", *, number: int = 0, repeat: int = 7) -> None:
    """Time a statement with the caller's variables, as `%timeit` and `%%timeit` do."""
    caller = sys._getframe(1)
    at_top = caller.f_locals is caller.f_globals
    names = caller.f_globals if at_top else {**caller.f_globals, **caller.f_locals}
    timer = Timer(statement, setup, globals=names)
    number = number or timer.autorange()[0]
    mean = sum(timer.repeat(repeat, number)) / repeat / number
    print(f"{mean:.3g} s per loop (mean of {repeat} runs, {number:,} loops each)")


@contextlib.contextmanager
def capture(*, stdout: bool = True, stderr: bool = True) -> Iterator[object]:
    """Collect what the block and its workers print, as `%%capture` does."""
    from IPython.utils.capture import capture_output

    with capture_output(stdout, stderr, display=False) as captured:
        yield captured
        pump.before_cell_ends()
