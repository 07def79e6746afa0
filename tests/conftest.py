import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernel import METHODS, PRELUDE, Kernel, with_path
from tests.quick import REPEATS, is_quick


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a few tests of every package")
    parser.addoption("--brief", action="store_true", help="leave out tests that repeat others")
    parser.addoption("--full", action="store_true", help="run the long tests at their full length")
    parser.addoption("--seed", type=int, default=0, help="for the tests that choose at random")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and would hand that on to all that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [item for item in items if is_quick(item.nodeid)]
    if config.getoption("--brief"):
        items[:] = [item for item in items if not REPEATS.search(item.nodeid)]


@pytest.fixture(scope="session")
def fake_device(tmp_path_factory):
    """The variables under which `import fakedev` gives torch a device with real storages."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ on Linux")
    torch = pytest.importorskip("torch", minversion="2.10")  # The C++ interface that it uses.
    from filelock import FileLock  # torch needs it.

    source = Path(__file__).with_name("device")
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # One build serves all of the run's processes.
        folder = folder.parent
    home, library = Path(torch.__file__).parent, folder / "device.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", source / "device.cpp", "-o", library]
    command += [
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        f"-I{home}/include",
        f"-I{sys.prefix}/include",  # Where conda keeps the headers.
    ]
    with FileLock(folder / "device.lock"):
        if not library.exists():
            subprocess.run([*command, f"-L{home}/lib", "-lc10", "-ltorch_cpu"], check=True)
    return with_path(source) | {"MPNB_TEST_DEVICE_LIBRARY": os.fspath(library)}


@pytest.fixture
def kernel():
    """A kernel under spawn, with mpnb loaded, that has run `PRELUDE`."""
    with Kernel() as started, started.leaving_no_descriptor():
        started.run(PRELUDE)
        yield started


@pytest.fixture(params=METHODS)
def any_kernel(request):
    """The same, under each start method in turn."""
    with Kernel(request.param) as started, started.leaving_no_descriptor():
        started.run(PRELUDE)
        yield started


@pytest.fixture(scope="module")
def _module_kernel():
    with Kernel() as started, started.leaving_no_descriptor():
        started.run(PRELUDE)
        yield started


@pytest.fixture
def shared(_module_kernel):
    """One kernel for a whole file, for tests that leave nothing behind."""
    yield _module_kernel
    _module_kernel.run("%mpnb stop\n%mpnb single off")
