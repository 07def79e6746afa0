"""Runs the conformance notebooks that use only pools and executors inside `mpnb.cluster`."""

import importlib.util
import re

import pytest

from tests.test_conformance import ROOT, cells_of

_POOLS = re.compile(r"\bPool\(|ProcessPoolExecutor|joblib|n_jobs")
_LOCAL_WORKERS = re.compile(r"DataLoader|\bProcess\b|mp\.spawn|launch|os\.fork")
NOTEBOOKS = [
    path
    for folder in ("parity", "beyond", "exact")
    for path in sorted((ROOT / folder).glob("*.py"))
    if _POOLS.search(text := path.read_text(encoding="utf-8")) and not _LOCAL_WORKERS.search(text)
]
# Those that cannot run there, each with a part of the message that says why.
_OF_THIS_MACHINE = "it belongs to one machine"
REFUSED = {
    "global_lock_value_array": _OF_THIS_MACHINE,
    "editor_sets_file_variable": _OF_THIS_MACHINE,  # A manager's list.
    "numpy_view_of_shared_memory": _OF_THIS_MACHINE,
    "reopened_file_keeps_its_options": _OF_THIS_MACHINE,
    "environ_and_cwd_between_pools": "has its own files",
    "plain_pickle_files_in_worker": "has its own files",
    "address_reused_hides_change": "lacks lib, which this work needs",
    "import_read_a_variable_that_changed": "lacks lib, which this work needs",
    "task_tensor_written_in_place": "On a cluster that is a copy",
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_notebook_on_a_cluster(dask, path):
    text = path.read_text(encoding="utf-8")
    for package in re.findall(r"(?m)^(?:import|from) (torch|h5py|multiprocess|dill)\b", text):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    with dask.new_kernel() as kernel:
        # Kept outside the notebook's namespace, which the notebook may reset or look through.
        kernel.run(f"__import__('mpnb').cluster({dask.address!r}).__enter__()")
        for code in cells_of(text):
            cell = kernel.finish(kernel.start(code))
            if cell.error:
                said = cell.output + cell.traceback
                assert REFUSED.get(path.stem, "no error") in said, said
                return
            for expected in re.findall(r"(?m)^# prints: (.*)$", code):
                assert expected in cell.output
        assert path.stem not in REFUSED
