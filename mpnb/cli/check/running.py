"""Runs the cells in a kernel under spawn, for `mpnb check --run`.

Errors and hangs become findings, and so does whatever `mpnb.status()` has found in that kernel.
"""

import ast
import contextlib
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpnb.cli.check.findings import LOAD_FIX, CannotCheck, Finding, Report
from mpnb.cli.kernel import Content, DidNotStart, Kernel
from mpnb.cli.reading import Cell

PROBE_SECONDS = 30
INTERRUPT_SECONDS = 3
LAST_WAIT = "%mpnb wait  # After the last cell."

# Makes spawn the default, as on Windows. If this called `set_start_method`, the notebook's own call
# of it would raise.
DEFAULT_TO_SPAWN = """
import importlib, importlib.util
for package in filter(importlib.util.find_spec, packages):
    context = importlib.import_module(package + ".context")._default_context
    context._default_context = context.get_context("spawn")
"""
# Tracebacks name a cell by its count and mpnb by the history. Both are made to match its position.
RENUMBER = """
import sys
shell = get_ipython()
shell.execution_count = number
for history in shell.history_manager.input_hist_parsed, shell.history_manager.input_hist_raw:
    history += [""] * (number - len(history))
sys.last_traceback = None
"""
# The line is not read from the printed traceback, which an exception may replace with its own text.
FAILED_LINE = """
next(line for frame, line in __import__("traceback").walk_tb(__import__("sys").last_traceback)
     if frame.f_globals is globals())
"""
MPNB_FINDINGS = """
[[each["code"], each["message"], each["fix"]] for each in __import__("mpnb").status()["findings"]]
if "mpnb" in get_ipython().extension_manager.loaded else []
"""
# What a worker prints when it cannot unpickle its task. A stock Pool replaces such a worker and
# waits for the task for ever.
LOST_TASK = re.compile(
    r"(?s)SpawnPoolWorker-\d+:.*?AttributeError: "
    r"(?:Can't get attribute '([^']+)' on <module '__main__'"
    r"|module '__main__' has no attribute '([^']+)')"
)


def run_cells(cells: list[Cell], folder: Path, timeout: float, report: Report) -> None:
    """Run the cells until one fails, with `timeout` for each, and add to the report."""
    # Importing multiprocess brings in dill, so a notebook that has no use for it is spared that.
    uses_dill = any(re.search(r"\b(multiprocess|datasets|pathos)\b", cell.source) for cell in cells)
    packages = ["multiprocessing", "multiprocess"] if uses_dill else ["multiprocessing"]
    reported: set[tuple[str, str]] = set()
    with _exit_on_terminate(), _clean_kernel(folder) as kernel:
        _send_privately(kernel, DEFAULT_TO_SPAWN, packages=packages)
        for cell in [*cells, *_last_wait(cells)]:
            failure, responsive = _run_cell(kernel, cell, timeout)
            if failure:
                report.findings.append(failure)
            measured = _ask(kernel, MPNB_FINDINGS) if responsive else None
            for code, message, fix in measured or []:
                if (code, message) not in reported and not cell.may_fail:
                    report.findings.append(Finding(cell.number, None, code, message, fix))
                reported.add((code, message))
            if failure:
                if cell in cells[:-1]:
                    report.notes.append(f"the cells after cell {cell.number} were not run")
                return


def _last_wait(cells: list[Cell]) -> list[Cell]:
    """Return a cell that waits for the background cells, if any, under the last one's number."""
    return [Cell(cell.number, LAST_WAIT) for cell in cells if cell.is_background][-1:]


@contextlib.contextmanager
def _clean_kernel(folder: Path) -> Iterator[Kernel]:
    """Start a kernel with an empty IPython profile.

    A colleague has neither this user's start-up files nor the extensions that they load.
    """
    with tempfile.TemporaryDirectory(prefix="mpnb-check-", ignore_cleanup_errors=True) as empty:
        try:
            kernel = Kernel(folder, os.environ | {"IPYTHONDIR": empty, "PYTHONSTARTUP": ""})
        except DidNotStart as error:
            raise CannotCheck(str(error)) from None
        with kernel:
            yield kernel


def _run_cell(kernel: Kernel, cell: Cell, timeout: float) -> tuple[Finding | None, bool]:
    """Run a cell. Return how it failed, if it did, and whether the kernel still answers."""
    kernel.wait(_send_privately(kernel, RENUMBER, number=cell.number), PROBE_SECONDS)
    stderr = ""

    def lost_task() -> re.Match[str] | None:
        nonlocal stderr
        stderr = (stderr + kernel.new_stderr())[-20_000:]
        return LOST_TASK.search(stderr)

    kernel.new_stderr()
    request = kernel.send(cell.source)
    # A cell that shows the hang on purpose, or sets its own limit, is left to end by itself.
    patient = cell.may_fail or "timeout" in cell.source.lower()
    reply = kernel.wait(request, timeout) if patient else kernel.wait(request, timeout, lost_task)
    if reply is not None:
        if reply["status"] == "ok" or cell.may_fail:
            return None, True
        return _error(cell, reply, _failed_line(kernel, cell)), True
    if not kernel.is_alive():
        fix = "run this cell by hand: native code crashed, memory ran out, or it ends the process"
        return Finding(cell.number, None, "kernel_died", "the kernel died under spawn", fix), False

    # A kernel that waits on a stock Pool now and then sleeps through the first interrupt.
    reply = _interrupt(kernel, request) or _interrupt(kernel, request)
    if match := lost_task():
        message = f"hangs under spawn: a Pool worker could not find `{match[1] or match[2]}`"
        fix = LOAD_FIX
    else:
        message = f"was still running after {timeout:g} s under spawn"
        fix = "if it is only slow, raise --timeout; `%mpnb stacks` shows where workers are stuck"
    line = _failed_line(kernel, cell) if reply else None
    return Finding(cell.number, line, "hang", message, fix), reply is not None


def _interrupt(kernel: Kernel, request: str) -> Content | None:
    if kernel.is_alive():
        kernel.manager.interrupt_kernel()
    return kernel.wait(request, INTERRUPT_SECONDS)


def _error(cell: Cell, reply: Content, line: int | None) -> Finding:
    """Make a finding of the exception that a cell raised."""
    name, text = reply.get("ename", "error"), str(reply.get("evalue", ""))
    lines = [each.strip() for each in text.splitlines() if each.strip()] or [""]
    fix = "if the cell works under fork, " + LOAD_FIX + "; otherwise mend the error"
    advice = re.search(r"(?s)^\s*to fix it\s+(.*)", text, re.MULTILINE)
    if advice:  # mpnb's own errors say what to do.
        fix = " ".join(advice[1].split())
    elif name == "StdinNotImplementedError":
        fix = "it asks for typed input: tag the cell `skip-execution`, or check without --run"
    elif name == "ModuleNotFoundError":
        fix = f"install the package for {sys.executable}"
    # A loader's error holds the worker's whole traceback, which ends with the cause.
    summary = lines[-1] if "Original Traceback" in text else lines[0]
    message = f"fails under spawn: {name}: {summary[:300]}".removesuffix(": ")
    if source := re.search(r"comes from background cell (\d+)", str(reply.get("traceback"))):
        return Finding(int(source[1]), None, "cell_failed", message, fix)
    return Finding(cell.number, line, "cell_failed", message, fix)


def _failed_line(kernel: Kernel, cell: Cell) -> int | None:
    """Return the line of the cell at which the last exception was raised, if it is known."""
    line = _ask(kernel, FAILED_LINE)
    if line is None or cell.source == LAST_WAIT:
        return None
    if cell.source.lstrip().startswith("%%"):  # A magic counts lines its own way.
        return None
    dropped = cell.source[: -len(cell.source.lstrip())].count("\n")  # IPython skips blank lines.
    return int(line) + dropped


def _send_privately(kernel: Kernel, code: str, **names: object) -> str:
    """Run code that leaves no trace in the notebook's namespace or history."""
    return kernel.send(f"exec({code!r}, {names!r})", silent=True)


def _ask(kernel: Kernel, expression: str) -> Any:
    """Evaluate an expression that gives plain data in the kernel. Return None if that fails."""
    # The value comes back as a string, so that IPython does not shorten or wrap it.
    request = kernel.send("", silent=True, user_expressions={"it": f"ascii({expression})"})
    reply = kernel.wait(request, PROBE_SECONDS) or {}
    text = reply.get("user_expressions", {}).get("it", {}).get("data", {}).get("text/plain")
    return ast.literal_eval(ast.literal_eval(text)) if text else None


@contextlib.contextmanager
def _exit_on_terminate() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that a CI job's time limit skips no clean-up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
