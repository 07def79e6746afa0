"""Work that must grow in proportion to its size, timed at one size and at ten times that."""

from typing import NamedTuple

from tests.kernel import Kernel

MOST = 20  # Linear growth gives 10, and quadratic 100.


class Case(NamedTuple):
    title: str
    size: int
    setup: str  # It finds the size in `N`.
    timed: str


CASES = [
    Case(
        "A global list of closures",
        10_000,
        "functions = [(lambda n: lambda: n)(n) for n in range(N)]",
        "assert pool.apply(lambda: functions[-1]()) == N - 1",
    ),
    Case(
        "A global list of named functions",
        1_000,
        "exec(''.join(f'def f{n}(): return {n}\\n' for n in range(N)))\n"
        "functions = [globals()[f'f{n}'] for n in range(N)]",
        "assert pool.apply(lambda: functions[-1]()) == N - 1",
    ),
    Case(
        "Tasks, each with a new class",
        500,
        "def make(n):\n    return type('Item', (), {'n': n})()",
        "assert all(pool.apply(getattr, (make(n), 'n')) == n for n in range(N))",
    ),
    Case(
        "Nodes in a linked list",
        10_000,
        "class Node:\n    def __init__(self, next): self.next = next\n"
        "head = None\nfor _ in range(N): head = Node(head)",
        "assert pool.apply(lambda: type(head.next)) is Node",
    ),
    Case(
        "Cells that `mpnb check` reads",
        2_000,
        """
import json, nbformat, pathlib  # The import can take seconds, which would hide the growth.
from mpnb.cli.check.command import check
kinds = [
    "def f{n}(x):\\n    return x + v{n}", "v{n} = [{n}]", "class C{n}:\\n    size = {n}",
    "if v1:\\n    w{n} = 1\\nfor i in range(3):\\n    w{n} = i",
    "import multiprocessing\\nwith multiprocessing.Pool() as p:\\n    p.map(f{m}, range(3))",
]
sources = [kinds[n % 5].format(n=n, m=n - 4) for n in range(N)]
cells = [{"cell_type": "code", "source": source} for source in sources]
(path := pathlib.Path("long.ipynb")).write_text(json.dumps({"nbformat": 4, "cells": cells}))
""",
        "assert len(check(path).findings) == N // 5",
    ),
]


def seconds(case: Case, size: int) -> float:
    with Kernel() as kernel:
        kernel.run(f"import multiprocessing, time\nN = {size}\n{case.setup}")
        kernel.run("pool = multiprocessing.Pool(1)\npool.apply(abs, (1,))")
        kernel.run(
            f"began = time.perf_counter()\n{case.timed}\nspent = time.perf_counter() - began"
        )
        return kernel.value("spent")


def measure() -> dict[Case, tuple[float, float]]:
    return {case: (seconds(case, case.size), seconds(case, 10 * case.size)) for case in CASES}
