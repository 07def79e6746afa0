"""Makes many settings in one kernel, and compares what they do there and in one worker."""

import importlib.util
from typing import NamedTuple

import pytest


class Row(NamedTuple):
    imports: str
    change: str
    look: str  # An expression that the change affects.

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.imports.replace(",", ".").split()[0].split(".")[0])


_LOOK = """
looks = {}
def look():
    answers = {}
    for name, function in looks.items():
        try:
            answers[name] = repr(function())
        except Exception as error:
            answers[name] = f"raised {type(error).__name__}"
    return answers
"""


def compare(kernel, rows):
    """For each row, its answer before the change, after it, and in a worker."""
    rows = {name: row for name, row in rows.items() if row.is_installed}
    cell = [f"import {row.imports}\nlooks[{n!r}] = lambda: ({row.look})" for n, row in rows.items()]
    kernel.run("\n".join([_LOOK, "import multiprocessing", *cell]))
    before = kernel.value("look()")
    # In one cell, since some settings belong to the context that a cell runs in.
    changes = "\n".join(row.change for row in rows.values())
    kernel.run(f"{changes}\nseen = look(), multiprocessing.Pool(1).apply(look)")
    after, in_worker = kernel.value("seen")
    findings = kernel.value("__import__('mpnb').status()['findings']")
    assert not findings, findings
    return {name: (before[name], after[name], in_worker[name]) for name in rows}


def assert_follows(answers, name):
    if name not in answers:
        pytest.skip("its library is not installed")
    before, after, in_worker = answers[name]
    assert before != after == in_worker
