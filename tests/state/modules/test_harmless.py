"""Generated notebooks give the same results, and leave the same files, with mpnb as without it.

The quick form runs 50 cases, and `--full` 1,000; `--seed` picks others.
"""

import pytest

from tests.kernel import Kernel, posix_only
from tests.state.modules.effects import BATCH_SIZE, PRELUDE, Case, cases_of

pytest.importorskip("joblib")
pytestmark = [posix_only, pytest.mark.timeout(900)]

WARM_STARTS = [True, "spares", True, "spares", False]


def pytest_generate_tests(metafunc):
    if "batch" in metafunc.fixturenames:
        count = 1000 if metafunc.config.getoption("--full") else 50
        metafunc.parametrize("batch", range(count // BATCH_SIZE))


def outcomes(cases, warm_start=None):
    """Without mpnb, unless it is given a `warm_start`."""
    is_loaded = warm_start is not None
    with Kernel(load=is_loaded, tidy=is_loaded) as kernel:
        for case in cases:
            case.write_files(kernel.folder)
        kernel.run(f"%config Mpnb.warm_start = {warm_start!r}" if is_loaded else "pass")
        kernel.run(PRELUDE)
        kernel.run(f"sys.path.append({str(kernel.folder.resolve().parent / 'site-packages')!r})")
        found = {}
        for case in cases:
            errors = [kernel.finish(kernel.start(cell)).error for cell in case.cells()]
            found[case] = next(filter(None, errors), None) or kernel.value("outcome")
        return found


def test_results_and_files_are_as_without_mpnb(pytestconfig, batch):
    cases = list(cases_of(pytestconfig.getoption("--seed"), batch))
    expected, found = outcomes(cases), outcomes(cases, WARM_STARTS[batch % len(WARM_STARTS)])
    assert [case for case in cases if type(expected[case]) is str] == [], "these fail without mpnb"
    different = [case for case in cases if found[case] != expected[case]]
    for case in different:
        print(f"{case.describe()}\nwithout mpnb: {expected[case]}\nwith it:      {found[case]}\n")
    assert not different


def test_a_library_that_writes_files_runs_its_exit_handler_in_a_spare():
    cases = [
        Case(0, ("scratch folder",), "installed", "used", "spawned pool"),
        Case(1, ("removed folder", "exit handler"), "installed", "used", "loky"),
    ]
    assert outcomes(cases, "spares") == outcomes(cases)


def test_notes_for_an_exit_handler_take_along_nothing_that_rests_on_them():
    others = "loader that runs once", "descriptor opened on first use"
    cases = [
        Case(n, (other, "rows written at exit"), "installed", "used, after the notebook", "loky")
        for n, other in enumerate(others)
    ]
    assert outcomes(cases, "spares") == outcomes(cases)
