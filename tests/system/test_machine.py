import os
from unittest import mock

import pytest

from mpnb.system import machine
from tests.kernel import posix_only

GB = 1 << 30


@posix_only
@pytest.mark.parametrize("has_proc", [True, False])
def test_the_umask_is_read_without_being_set(has_proc, monkeypatch):
    if not has_proc:
        no_file = mock.Mock(side_effect=FileNotFoundError)
        monkeypatch.setattr(machine, "open", no_file, raising=False)
    before = os.umask(0o027)
    try:
        with mock.patch("os.umask", side_effect=AssertionError):
            assert machine.umask() == 0o027
    finally:
        os.umask(before)


@pytest.mark.parametrize(("count", "fits"), [(1, True), (2, False)])
def test_the_commit_limit_counts_though_memory_is_free(count, fits, monkeypatch):
    monkeypatch.setattr(machine, "memory_available", lambda: 30 * GB)
    monkeypatch.setattr(machine, "_commit_available", lambda: 6 * GB)
    assert machine.has_room_for(machine.Footprint(GB // 4, 3 * GB), count) is fits
