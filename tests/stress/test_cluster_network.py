"""A cluster on a slow network, with a machine that is cut off."""

import os
import subprocess
import sys

import pytest

from tests.kernel import linux_only
from tests.manual import ROOT


@linux_only
@pytest.mark.timeout(600)
def test_a_machine_that_is_cut_off_loses_and_doubles_no_result(request):
    if not (request.config.getoption("--full") and os.geteuid() == 0):
        pytest.skip("needs --full, and root for network namespaces")
    command = ["unshare", "--net", sys.executable, "-m", "tests.clusters.delayed_network"]
    subprocess.run(command, cwd=ROOT, check=True)
