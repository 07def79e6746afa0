"""The pytest plugin of `.ci/joblib`. The tests that docs/libraries.md lists must fail."""

import re
from pathlib import Path

import pytest

import mpnb

LIBRARIES = Path(__file__).parents[2] / "docs/libraries.md"


def pytest_configure():
    mpnb.enable()
    from joblib import parallel

    assert parallel.DEFAULT_BACKEND == "mpnb"


def pytest_collection_modifyitems(items):
    listed = re.findall(r"`(test_[\w\[\]-]+)`", LIBRARIES.read_text(encoding="utf-8"))
    for item in items:
        if item.originalname in listed or item.name in listed:
            item.add_marker(pytest.mark.xfail(reason="it needs loky itself", strict=True))
