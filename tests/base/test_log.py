import logging

import pytest

from mpnb.base import log
from tests.manual import cells_in

WORK = "with mp.Pool(1) as pool: pool.apply(abs, (1,))"


def test_only_the_named_errors_are_ignored_and_they_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "mpnb"), log.ignoring(KeyError, doing="looking"):
        raise KeyError
    [record] = caplog.records
    assert (record.message, record.exc_info[0]) == ("Ignored an error while looking.", KeyError)
    with pytest.raises(ValueError), log.ignoring(KeyError, doing="looking"):
        raise ValueError


def test_it_is_silent_even_if_the_notebook_logs_everything(kernel):
    kernel.run("import logging; logging.basicConfig(level=logging.DEBUG)")
    assert not kernel.run(WORK).output


def test_the_manuals_lines_turn_it_on_in_workers_too(kernel):
    kernel.run(cells_in("errors.md", "setLevel")[0])
    lines = kernel.run(WORK).output.splitlines()
    assert any("MainProcess" in line and "Started SpawnPoolWorker-1" in line for line in lines)
    assert any("SpawnPoolWorker-1 mpnb:" in line for line in lines)
