"""`mpnb doctor --full` uses each part of mpnb in a throwaway kernel, and checks the results."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mpnb.cli.kernel import Content, DidNotStart, Kernel

SECONDS = 180  # For each check. A first import of torch can take a minute on Windows.


class Check(NamedTuple):
    name: str
    needs: str | None  # A package, or words for something else that is missing.
    code: str


_SET_UP = """
    %load_ext mpnb
    import multiprocessing as mp, os, threading, time, mpnb
    mp.set_start_method("spawn", force=True)
    def expect(got, wanted):
        if got != wanted:
            raise AssertionError(f"expected {wanted!r}, but got {got!r}")
"""

CHECKS = [
    Check("pool", None, """
        scale = 3
        with mp.Pool(2) as pool:
            expect(pool.map(lambda n: n * scale, range(9)), list(range(0, 27, 3)))
            scale = 4
            expect(pool.apply(lambda: (scale, os.getpid() == mp.parent_process().pid)), (4, False))
    """),
    Check("executor", None, """
        from concurrent.futures import ProcessPoolExecutor
        from dataclasses import dataclass
        @dataclass
        class Point:
            x: int
        with ProcessPoolExecutor(2) as executor:
            expect(list(executor.map(Point, range(3))), [Point(0), Point(1), Point(2)])
    """),
    Check("shared things", None, """
        count, (ours, theirs) = mp.Value("i", 1), mp.Pipe()
        def answer(end):
            with count.get_lock():
                count.value += 1
            end.send(end.recv() * 2)
        process = mp.Process(target=answer, args=[theirs])
        process.start()
        theirs.close()
        ours.send("ab" * 50_000)
        expect((len(ours.recv()), count.value), (200_000, 2))
        process.join()
    """),
    Check("large data", "numpy", """
        import numpy as np
        table, parts = np.arange(8_000_000), [np.full(150_000, n) for n in range(40)]
        def edit(_):
            table[0] -= 1
            return int(table[1:].sum()), [int(part[-1]) for part in parts], table[-2_000_000:]
        with mp.Pool(1) as pool:
            total, ends, tail = pool.apply(edit, [bytes(20_000_000)])
        expect((total, ends, int(table[0])), (int(table.sum()), list(range(40)), 0))
        expect(bool((tail == table[-2_000_000:]).all()), True)
    """),
    Check("crash", None, """
        with mp.Pool(1) as pool:
            crashed = pool.apply_async(os._exit, [77])
            crashed.wait()
            try:
                report = crashed.get()
            except mpnb.WorkerCrash as error:
                report = str(error)
            expect(("exit code 77" in report, pool.apply(abs, [-1])), (True, 1))
    """),
    Check("hand-over", None, """
        def stick_in_a_worker(n):
            if n == 2 and mp.parent_process():
                open("stuck", "w").close()
                time.sleep(3600)
            return n * n
        with mp.Pool(1) as pool:
            squares = pool.map_async(stick_in_a_worker, range(5), 1)
            while not (os.path.exists("stuck") or squares.ready()):
                time.sleep(0.05)
            with mpnb.single_process():
                expect(squares.get(), [0, 1, 4, 9, 16])
    """),
    Check("loader", "torch", """
        import torch
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                return torch.full((50_000,), float(index))
        loader = torch.utils.data.DataLoader(Rows(), 2, num_workers=2)
        expect(torch.cat(list(loader)).mean(1).tolist(), list(range(8)))
    """),
]  # fmt: skip

_FIND_DEVICES = """
    import torch
    kinds = dict.fromkeys(["cuda", "mps", "xpu", torch._C._get_privateuse1_backend_name()])
    modules = {kind: getattr(torch, kind) for kind in kinds if hasattr(torch, kind)}
    counts = {kind: module.device_count() for kind, module in modules.items()}
    print("cpu", *(f"{kind}:{n}" for kind, count in counts.items() for n in range(count)))
"""

_TENSORS = """
    held = torch.arange(300_000.0).to(device)
    def add(given):
        held.add_(1)
        return held + given
    with mp.Pool(1) as pool:
        result = pool.apply(add, [torch.ones(300_000).to(device)])
    expect(result.device, held.device)
    expect(result.cpu().equal(torch.arange(300_000.0) + 2), True)
    expect(held.cpu().equal(torch.arange(300_000.0)), True)
"""


class _Failed(Exception):
    pass


class _Notebook:
    """Runs cells in a kernel, and starts a new one after a failure so that it causes no more."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cleanup = contextlib.ExitStack()
        self._kernel: Kernel | None = None

    def run(self, code: str) -> str:
        """Run a cell and return what it printed, or raise `_Failed`."""
        kernel = self._kernel
        if kernel is None:
            try:
                kernel = self._cleanup.enter_context(Kernel(self._folder, os.environ))
            except DidNotStart as error:
                raise _Failed(error) from None
            self._kernel = kernel
            self.run(_SET_UP)
        printed: list[str] = []

        def hear(_kind: str, content: Content) -> None:
            if content.get("name") == "stdout":
                printed.append(content["text"])

        request = kernel.send(textwrap.dedent(code), hear)
        reply = kernel.wait(request, SECONDS)
        if reply and reply["status"] == "ok":
            return "".join(printed)
        lost = f"no answer in {SECONDS} s" if kernel.is_alive() else "the kernel died"
        self.close()
        raise _Failed(f"{reply['ename']}: {reply['evalue']}" if reply else lost)

    def close(self) -> None:
        self._kernel = None
        self._cleanup.close()


def _checks(notebook: _Notebook) -> Iterator[Check]:
    """Yield the fixed checks, and then one for each device that torch finds."""
    yield from CHECKS
    try:
        devices = notebook.run(_FIND_DEVICES).split() if _has("torch") else ["cpu"]
    except _Failed:
        yield Check("devices", None, _FIND_DEVICES)
        return
    for device in devices:
        code = f"import torch\ndevice = {device!r}{textwrap.dedent(_TENSORS)}"
        yield Check(f"tensors on {device}", "torch", code)
    if devices == ["cpu"]:
        yield Check("tensors on a GPU", "a GPU that torch can use", "")


def _has(package: str) -> bool:
    return package.isidentifier() and importlib.util.find_spec(package) is not None


def run() -> bool:
    """Print a line for each check, and return whether none failed."""
    failures = 0
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.closing(_Notebook(Path(folder))) as notebook,
    ):
        for name, needs, code in _checks(notebook):
            began = time.perf_counter()
            outcome = f"skipped: it needs {needs}"
            try:
                if needs is None or _has(needs):
                    notebook.run(code)
                    outcome = f"ok, in {time.perf_counter() - began:.1f} s"
            except _Failed as failure:
                failures += 1
                outcome = f"FAILED: {' '.join(str(failure).split())}"
            print(f"{name:<21} {outcome}", flush=True)
    return not failures


def main() -> None:
    """Run the checks as a process of their own.

    `%mpnb doctor --full` starts this, as it must not disturb its own kernel's workers.
    """
    with contextlib.suppress(KeyboardInterrupt):
        raise SystemExit(not run())
