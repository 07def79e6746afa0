"""`doctor --full`."""

import re

from mpnb.cli import main, self_test
from tests.kernel import needs_torch


@needs_torch
def test_every_check_passes_and_the_notebooks_own_pool_is_left_alone(kernel):
    output = kernel.run("pool = mp.Pool(1)\n%mpnb doctor --full").output
    passed = re.findall(r"(?m)^(\S.*?) +ok, in", output)
    assert passed[:8] == [*(check.name for check in self_test.CHECKS), "tensors on cpu"]
    assert len(passed) > 8 or "skipped: it needs a GPU" in output
    assert kernel.value("pool.apply(abs, [-1]), codes()") == (1, [])


def test_a_failure_gives_status_1_and_the_rest_still_run(monkeypatch, capsys):
    checks = [
        self_test.Check("wrong", None, "expect(1, 2)"),
        self_test.Check("lacking", "no_such_package", ""),
        self_test.Check("right", None, "expect(1, 1)"),
    ]
    monkeypatch.setattr(self_test, "_checks", lambda _: checks)
    monkeypatch.setattr("mpnb.patches.install", lambda: None)  # Not in pytest's own process.
    monkeypatch.setattr("mpnb.monitor.doctor.report", lambda: (True, "report"))
    assert main(["doctor", "--full"]) == 1
    _, wrong, lacking, right = capsys.readouterr().out.splitlines()
    assert wrong.endswith("FAILED: AssertionError: expected 2, but got 1")
    assert lacking.endswith("skipped: it needs no_such_package") and " ok, in " in right
