"""Runs the self-checking notebooks in conformance/, each in a kernel of its own.

They are in percent format: `# %%` separates cells, `# %name` is a magic, and `# prints: TEXT`
says what the cell's output must hold. `# shows: TEXT` says the same of its displays, and
`# types: TEXT` answers its next prompt.

MPNB_TEST_METHODS picks start methods (such as `spawn,fork`, or `default` for none), and
MPNB_TEST_WARM picks how workers start: `template` or `spares`, which waits after each cell until
they are ready; `reused`, which is spares that have been workers before; or `off`.
MPNB_TEST_SHELL=terminal pastes the cells into terminal IPython, and
MPNB_TEST_PROFILE=macos imitates macOS.
"""

import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

from tests.front_end import run_marked
from tests.kernel import METHODS, UNDER_WINE, Kernel

ROOT = Path(__file__).parent / "conformance"
CHOSEN = os.environ.get("MPNB_TEST_METHODS", ",".join(METHODS)).split(",")
WARM = os.environ.get("MPNB_TEST_WARM", "")
WARM_SETTING = {"spares": '"spares"', "reused": '"spares"', "off": "False"}

CAUSED_BY_FORK = {
    "dataset_holds_open_npz",
    "global_random_streams_differ",
    "pool_after_threaded_torch_op",
}


# These fail under Wine, with or without mpnb.
PREVENTED_BY_WINE = {
    "ddp_gloo_matches_one_process": "Gloo's `all_reduce` never returns",
    "ranks_return_their_results": "Gloo's `all_reduce` never returns",
    "joblib_keeps_every_version_of_module_data": "psutil cannot read private memory",
    "joblib_workers_load_unused_modules_array": "psutil cannot read private memory",
}


def applies(path, method):
    if path.parent.name == "hard_under_fork":
        return method == "fork"
    if path.parent.name in (
        "harmless",
        "costs",
        "reuse",
        "hosts",
    ):  # Those that are about fork choose it.
        return method in ("spawn", "default")
    if method != "fork":
        return True
    if "features" in path.parts:
        return "handed_over" in path.stem or path.parent.name == "like_a_cell"
    return path.stem not in CAUSED_BY_FORK


CASES = [
    pytest.param(
        path,
        method,
        id=f"{path.parent.name}/{path.stem}-{method}",
        marks=[pytest.mark.libraries] * (path.parent.name == "libraries"),
    )
    for path in sorted(ROOT.rglob("*.py"))
    for method in CHOSEN
    if applies(path, method)
]


def cells_of(text):
    cells = re.split(r"^# %%(?: .*)?\n", text, flags=re.MULTILINE)[1:]
    return [re.sub(r"^( *)# (?=%%?[a-z])", r"\1", cell, flags=re.MULTILINE) for cell in cells]


def open_shell(method, env):
    if os.environ.get("MPNB_TEST_SHELL") != "terminal":
        return Kernel(method, env=env)
    from tests.terminal import Terminal  # Not on Windows.

    return Terminal(method)


def use_the_spares(kernel, text):
    """With the notebook's libraries, and leaving no record of it."""
    kernel.run(f"""
        def _use():
            import multiprocessing, os, sys
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                pool.map(lambda n: os.environ.update(STRAY="1"), range(2), 1)
            if {"import torch" in text}:
                import torch
                list(torch.utils.data.DataLoader([1, 2], None, num_workers=2, multiprocessing_context="spawn"))
            sys.modules["mpnb.workers.in_kernel.worker"].history.clear()
            sys.modules["mpnb.pools.in_kernel.progress"].listed.clear()
        _use()
        del _use
    """)


@pytest.mark.parametrize(("path", "method"), CASES)
def test_notebook(path, method, request):
    if path.parent.name.startswith("hard") and sys.platform == "win32":
        pytest.skip("needs POSIX")
    if path.parent.name in ("fake_device", "like_a_cell") and os.environ.get("MPNB_TEST_SHELL"):
        pytest.skip("needs a kernel")
    if UNDER_WINE and path.stem in PREVENTED_BY_WINE:
        pytest.skip(f"under Wine, {PREVENTED_BY_WINE[path.stem]}")
    if path.parent.name == "windows" and sys.platform != "win32":
        pytest.skip("needs Windows")
    if sys.platform == "win32" and path.stem == "reused_worker_keeps_peak_memory":
        pytest.skip("Windows has no `resource`")
    if sys.platform == "win32" and path.stem == "working_folder_deleted":
        pytest.skip("Windows cannot delete a process's working folder")
    text = path.read_text(encoding="utf-8")
    if sys.version_info >= (3, 15) and "dill.dumps" in text:
        pytest.skip("dill cannot pickle a function on this Python, with or without mpnb")
    for package in re.findall(
        r"^(?:import|from) (torch|h5py|multiprocess|dill|joblib|mpmath|rich|matplotlib|networkx|loguru|distributed)\b",
        text,
        flags=re.MULTILINE,
    ):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    if (
        sys.platform != "linux"
        and re.search(r"['\"]fork['\"]|libc\.so|symlink", text)
        and path.parent.name in ("harmless", "costs")
    ):
        pytest.skip("needs Linux")
    if "mpnb.launch" in text and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    env = request.getfixturevalue("fake_device") if path.parent.name == "fake_device" else {}
    with open_shell(None if method == "default" else method, env) as kernel:
        if WARM in WARM_SETTING:
            kernel.run(f"%config Mpnb.warm_start = {WARM_SETTING[WARM]}")
        if WARM == "reused":
            use_the_spares(kernel, text)
        for code in cells_of(text):
            if WARM in ("template", "spares", "reused"):
                kernel.wait_until_warm()
            is_marked = re.search("^# (types|shows): ", code, flags=re.MULTILINE)
            output = run_marked(kernel, code) if is_marked else kernel.run(code).output
            for expected in re.findall(r"^# prints: (.*)$", code, flags=re.MULTILINE):
                assert expected in output
