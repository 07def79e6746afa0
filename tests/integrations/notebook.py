"""What the tests of libraries share."""

import contextlib
import importlib.util

import pytest

from tests.kernel import ABOUT_LOAD, Kernel

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to loopback.
}


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    reason = f"not installed: {', '.join(missing)}"
    return [pytest.mark.libraries, pytest.mark.skipif(bool(missing), reason=reason)]


@contextlib.contextmanager
def notebook(*cells, env=None):
    """A kernel under spawn that has run these cells."""
    with Kernel(env=_OFFLINE | (env or {})) as kernel:
        for cell in cells:
            kernel.run(cell)
        yield kernel


def workers(kernel, kind=None):
    """Those that the monitor has seen so far."""
    seen = kernel.value("__import__('mpnb').status()['workers']")
    return [worker for worker in seen if kind in (None, worker["kind"])]


def findings(kernel):
    """But for those about speed, which depend on the machine."""
    seen = kernel.value("__import__('mpnb').status()['findings']")
    return [f for f in seen if f["code"] not in ABOUT_LOAD - {"stalled"}]
