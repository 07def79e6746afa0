"""CPython's own tests, in a kernel with mpnb and in one without. mpnb may add no failure.

`bash .ci/cpython` runs this with Debian's Python, which has them. docs/platforms.md lists the
expected differences, and this reads its list.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.kernel import Kernel

pytestmark = [pytest.mark.cpython, pytest.mark.timeout(1800)]

SUITES = "test_multiprocessing_spawn", "test_multiprocessing_forkserver", "test_concurrent_futures"
PATIENCE = 200  # Seconds for one class of tests.
PLATFORMS = Path(__file__).parent.parent / "docs/platforms.md"

RUNNER = """
import gc, json, unittest
from test.support import threading_helper

# After each test it would wait seconds for mpnb's idle threads to end, and then only warn.
threading_helper.threading_cleanup = lambda *_: None

def cases(suite):
    for part in suite:
        yield from cases(part) if isinstance(part, unittest.TestSuite) else [part]

class Logged(unittest.TestResult):
    def log(self, test, outcome):
        with open(LOG, "a") as file:
            print(json.dumps([getattr(test, "test_case", test).id(), outcome]), file=file)
    def startTest(self, test):
        self.log(test, "it hung, or ended the kernel")
        self.earlier = len(self.errors), len(self.failures), len(self.skipped)
    def stopTest(self, test):
        errors, failures, skipped = self.earlier
        texts = [text for _, text in self.errors[errors:] + self.failures[failures:]]
        self.log(test, "".join(texts) or ("skipped" if self.skipped[skipped:] else "passed"))

def run(names):
    unittest.TestSuite(TESTS[name] for name in names).run(Logged())

# A test that fails leaves its executor running, and the suite's clean-up would wait for that.
import multiprocessing.util
clean_up = multiprocessing.util._cleanup_tests
multiprocessing.util._cleanup_tests = lambda: (gc.collect(), clean_up())
"""


def open_kernel(suite, load, log):
    kernel = Kernel(method=None, load=load)
    kernel.run(RUNNER + f"LOG = {str(log)!r}")
    kernel.run(f"import test.{suite} as module")
    kernel.run(
        "TESTS = {t.id(): t for t in cases(unittest.TestLoader().loadTestsFromModule(module))}"
    )
    return kernel


def outcomes_of(suite, load, log):
    """By test: passed, skipped, or what went wrong. A hang costs only the test that hung."""
    log.touch()
    kernel = open_kernel(suite, load, log)
    try:
        outcomes = dict.fromkeys(kernel.value("list(TESTS)"))
        while waiting := [name for name, outcome in outcomes.items() if outcome is None]:
            group = waiting[0].rpartition(".")[0] + "."
            names = [name for name in waiting if name.startswith(group)]
            try:
                kernel.run(f"run({names})", PATIENCE)
                outcomes |= dict.fromkeys(names, "its class was skipped, or could not be set up")
            except AssertionError:
                outcomes[names[0]] = "its class hung"
                kernel.close()
                kernel = open_kernel(suite, load, log)
            outcomes |= dict(map(json.loads, log.read_text().splitlines()))
        return outcomes
    finally:
        kernel.close()


@pytest.mark.parametrize("suite", SUITES)
def test_mpnb_adds_no_failure(suite, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        stock, loaded = threads.map(
            lambda load: outcomes_of(suite, load, tmp_path / f"{load}.jsonl"), [False, True]
        )
    passing = [name for name, outcome in stock.items() if outcome == "passed"]
    new = {name: loaded[name] for name in passing if loaded[name] != "passed"}
    print(
        f"{suite}: {len(stock)} tests, {len(passing)} pass without mpnb, {len(new)} of those differ"
    )
    assert len(passing) > len(stock) / 2
    expected = set(re.findall(r"`(test_\w+)`", PLATFORMS.read_text(encoding="utf-8")))
    unexpected = [f"{n}\n{text}" for n, text in new.items() if n.split(".")[-1] not in expected]
    assert not unexpected, "\n\n".join(unexpected)
