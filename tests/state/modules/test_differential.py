"""Generated notebooks give fork's answer or a warning, and never a silently wrong one.

The quick form runs 150 cases, and `--full` 1,000; `--seed` picks others. MPNB_TEST_CASES=37 with
`-k replay` runs one case alone, and MPNB_TEST_CASES=25-37 runs it after those of its kernel.
"""

import functools
import os
from collections import Counter
from typing import NamedTuple

import pytest

from tests.kernel import posix_only
from tests.state.modules.notebooks import BATCH_SIZE, PLACES, PRELUDE, Case, cases_of, warm_start_of
from tests.state.modules.support import PLAIN_FORK, StateKernel, mentions

pytestmark = [posix_only, pytest.mark.timeout(1800)]

PARTS = 6
RIGHT, STALE, WARNED, LOUD, RAISED, WRONG = VERDICTS = (
    "right",
    "stale, warned",
    "warned",
    "loud",
    "raised",
    "silently wrong",
)


class Outcome(NamedTuple):
    case: Case
    verdict: str
    detail: str

    @property
    def acceptable(self):
        return self.verdict in ((RIGHT, STALE) if PLACES[self.case.place].own else (RIGHT, WARNED))


def reports_of(cells):
    shown = [data for cell in cells for data in cell.displays]
    return [data["application/json"] for data in shown if "application/json" in data]


def is_right(report):
    return all(answer == report["fork"] for answer in report["workers"])


def is_stale(reports):
    """Whether the pool was right until the change, and then gave the old answer or the new."""
    *earlier, last = reports
    allowed = earlier[-1]["fork"], last["fork"]
    return all(map(is_right, earlier)) and all(answer in allowed for answer in last["workers"])


def judge(case, cells, kernel):
    reports = reports_of(cells)
    output = "".join(cell.output for cell in cells)
    error = "".join(cell.traceback or cell.error for cell in cells if cell.error)
    if not error:
        changed = [report["fork"][0] != case.default() for report in reports]
        assert changed == case.changed_at_reports(), f"the case itself is at fault: {reports}"
        if all(map(is_right, reports)):
            return Outcome(case, RIGHT, "")
    may_be_stale = case.is_script and case.has_living_pool and not error
    said = [cell.output.partition("state_not_sent")[2] for cell in cells]
    if may_be_stale and "stale_value" in output and is_stale(reports):
        verdict = STALE
    elif mentions(said + kernel.not_sent(), case.module.partition(".")[0]):
        verdict = WARNED
    elif error:
        verdict = LOUD if "TransferError" in error + output else RAISED
    else:
        verdict = WRONG
    return Outcome(case, verdict, "\n".join([*map(str, reports), output[-2000:], error[-2000:]]))


def run(cases, *, plain_fork=PLAIN_FORK):
    """Run cases of one batch in one kernel."""
    outcomes = []
    with StateKernel(plain_fork=plain_fork) as kernel:
        for case in cases:
            case.write_files(kernel.folder)
        kernel.run(f"""
            import importlib, sys, threading
            sys.path.append({str(kernel.folder.resolve().parent / "site-packages")!r})
            importlib.invalidate_caches()
            decoded = lambda text: bytes.fromhex(text).decode()
        """)
        early = {case: [kernel.run(code) for code in case.cells()[0]] for case in cases}
        kernel.load(warm_start_of(cases[0].number // BATCH_SIZE))
        kernel.run(PRELUDE)
        for case in cases:
            try:
                cells = early[case] + [kernel.attempt(code) for code in case.cells()[1]]
                if case.has_living_pool:
                    kernel.run("living.close()")
                outcomes.append(judge(case, cells, kernel))
            except AssertionError as error:
                error.add_note(case.describe())
                raise
    # Without mpnb a living pool keeps the old state, so there fork itself is no reference.
    return [
        o for o in outcomes if not (plain_fork and o.case.has_living_pool and o.verdict == WRONG)
    ]


@functools.cache
def run_batch(seed, batch):
    return run(list(cases_of(seed, batch)))


def outcomes_of(config, part=slice(None)):
    batches = range((1000 if config.getoption("--full") else 150) // BATCH_SIZE)[part]
    return [
        outcome for batch in batches for outcome in run_batch(config.getoption("--seed"), batch)
    ]


def table_of(outcomes):
    counts = Counter((o.case.place, o.verdict) for o in outcomes)
    counts.update(("all", o.verdict) for o in outcomes)
    rows = [["", *VERDICTS]]
    rows += [
        [place, *(counts[place, verdict] for verdict in VERDICTS)] for place in [*PLACES, "all"]
    ]
    return "\n".join(f"{name:<17}" + "".join(f"{n:>15}" for n in row) for name, *row in rows)


def show(outcomes):
    for case, verdict, detail in outcomes:
        warm_start = warm_start_of(case.number // BATCH_SIZE)
        print(f"{verdict}, with {warm_start=}: {case.describe()}\n{detail.strip()}\n")


def assert_acceptable(outcomes):
    failures = [outcome for outcome in outcomes if not outcome.acceptable]
    show(failures)
    print(table_of(outcomes))
    if failures:
        numbers = ", ".join(str(outcome.case.number) for outcome in failures)
        pytest.fail(f"cases {numbers} failed; to replay one, set MPNB_TEST_CASES", pytrace=False)


@pytest.mark.parametrize("part", range(PARTS))
def test_own_modules_are_right_and_installed_ones_right_or_warned(pytestconfig, part):
    assert_acceptable(outcomes_of(pytestconfig, slice(part, None, PARTS)))


def test_installed_modules_are_right_in_four_cases_of_five(pytestconfig, capsys):
    """Over all the parts, since one alone has too few cases to give a share."""
    outcomes = outcomes_of(pytestconfig)
    with capsys.disabled():
        print(f"\n{table_of(outcomes)}")
    installed = [outcome for outcome in outcomes if not PLACES[outcome.case.place].own]
    others = [outcome for outcome in installed if outcome.verdict != RIGHT]
    print("\n".join(f"{verdict}: {case}" for case, verdict, _ in others))
    assert len(others) / len(installed) <= 1 / 5


def test_the_cases_are_right_under_fork_without_mpnb(pytestconfig):
    outcomes = run(list(cases_of(pytestconfig.getoption("--seed"), 0)), plain_fork=True)
    assert_acceptable(outcomes)
    assert {outcome.verdict for outcome in outcomes} == {RIGHT}


@pytest.mark.skipif("MPNB_TEST_CASES" not in os.environ, reason="MPNB_TEST_CASES is not set")
def test_replay(pytestconfig):
    first, _, last = os.environ["MPNB_TEST_CASES"].partition("-")
    numbers = range(int(first), int(last or first) + 1)
    outcomes = []
    for batch in sorted({number // BATCH_SIZE for number in numbers}):
        cases = cases_of(pytestconfig.getoption("--seed"), batch)
        outcomes += run([case for case in cases if case.number in numbers])
    show(outcome for outcome in outcomes if outcome.acceptable)
    assert_acceptable(outcomes)


# Cases that the quick form does not draw, in batches that share a kernel.
RARE = {
    "before loading": [
        ("aliases parted", "native", "statement", "before loading"),
        ("aliases parted", "native", "own function", "before loading"),
        ("aliases joined", "native", "own function", "before loading"),
        ("property", "native", "own function", "before loading"),
        ("replaced function", "installed", "own function", "before loading"),
        ("replaced method", "installed", "exec", "before loading"),
    ],
    "held by a library that was imported earlier": [
        ("variable", "native", "mock.patch", "imported before loading"),
        ("aliases joined", "native", "mock.patch", "before loading"),
        ("cycle", "native", "mock.patch", "before loading"),
    ],
    "the order of a table, or a deletion": [
        ("OrderedDict", "own package", "statement", "living pool, changed back"),
        ("OrderedDict", "own package", "thread", "before loading"),
        ("deleted attribute", "own package", "thread", "before loading"),
    ],
    "code that seems to be a native package's own": [
        ("replaced function", "native", "exec", "later cell"),
        ("replaced method", "native", "exec", "with the pool"),
        ("replaced method", "native", "own function", "living pool, changed back"),
    ],
    "in place, in a script": [
        (kind, "script", "own function", "living pool")
        for kind in (
            "closure cell",
            "ContextVar",
            "replaced defaults",
            "replaced method",
            "threading.local",
        )
    ],
}


@pytest.mark.parametrize("batch", RARE)
def test_rare_cases(batch):
    assert_acceptable(run([Case(number, *row, "Pool") for number, row in enumerate(RARE[batch])]))
