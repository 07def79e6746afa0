"""Loading, unloading, settings, and mistakes in magics."""

import subprocess
import sys

import pytest

from tests.kernel import METHODS, Kernel, needs_torch


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("%mpnb frobnicate", "no command 'frobnicate'"),
        ("%mpnb method thread", "'thread' is not a start method"),
        ("%mpnb single maybe", "on or off"),
        ("%mpnb status now", "takes no argument"),
        ("%mpnb why", "needs something"),
        ("%mpnb why nothing_here", "NameError"),
        ("%mpnb why (", "SyntaxError"),
        ("%%spawn_safe --stup\nran = 1", "--stup is not an option"),
        ("%%spawn_safe a b\nran = 1", "one name"),
        ("%%spawn_safe ../up\nran = 1", "cannot be a module's name"),
        ("%%spawn_safe psutil\nran = 1", "would hide the real module"),
        ("%%time\n%%spawn_safe\nran = 1", "must be the first line"),
        ("%%single_process please\nran = 1", "takes no arguments"),
    ],
)
def test_a_wrong_argument_gets_one_line_and_runs_nothing(shared, cell, cause):
    failed = shared.fail(cell)
    assert failed.error.startswith("UsageError") and cause in failed.error
    assert not failed.traceback
    assert not shared.value("'ran' in globals()")


@pytest.mark.parametrize(
    "setting",
    [
        "device_transport = 'pigeon'",
        "sample_retries = -1",
        "worker_devices = [0.5]",
        "warm_start = 'yes'",
    ],
)
def test_a_wrong_setting_is_named_and_changes_nothing(shared, setting):
    name = setting.split()[0]
    before = shared.run(f"%config Mpnb.{name}").displays
    cell = shared.finish(shared.start(f"%config Mpnb.{setting}"))
    assert name in cell.output + cell.error and not cell.traceback
    assert shared.run(f"%config Mpnb.{name}").displays == before


def test_loading_chooses_no_start_method_and_starts_no_process():
    with Kernel(method=None) as kernel:
        kernel.run("import json, sys\n%mpnb status\n%mpnb method")
        assert kernel.value("sys.modules['multiprocessing'].get_start_method(True)") is None
        assert not kernel.value("{'numpy', 'torch'} & set(sys.modules) or None")
        assert not kernel.descendants()
        assert kernel.run("%mpnb method spawn\n%mpnb method").output == "spawn\n"


def test_a_worker_imports_no_heavy_library(shared):
    shared.run("with mp.Pool(1) as pool: loaded = pool.apply(lambda: list(sys.modules))")
    assert not {"IPython", "numpy", "torch"} & set(shared.value("loaded"))


def test_unloading_undoes_every_patch():
    with Kernel(load=False) as kernel:
        kernel.run("""
            import concurrent.futures.process, multiprocessing.pool, multiprocessing.synchronize
            import multiprocessing.shared_memory, sys
            def everything():
                modules = [m for n, m in sys.modules.items() if n.startswith(("multiprocessing", "concurrent"))]
                owners = modules + [v for m in modules for v in vars(m).values() if isinstance(v, type)]
                found = {(id(o), n): v for o in owners for n, v in vars(o).items() if callable(v) or hasattr(v, "__func__")}
                shell = get_ipython()
                lists = sys.meta_path, sys.path, shell.ast_transformers, shell.input_transformers_cleanup
                return found, [*map(list, lists), *map(list, shell.events.callbacks.values())]
            before = everything()
        """)
        kernel.run("%load_ext mpnb")
        kernel.run("%%spawn_safe made\ndef f(): pass")
        kernel.run("import made; file = made.__file__\n%unload_ext mpnb")
        kernel.run("""
            found, lists = everything()
            assert all(found[key] is value for key, value in before[0].items()) and lists == before[1]
            assert "made" not in sys.modules and not __import__("os").path.exists(file)
        """)
        assert "not found" in kernel.fail("%mpnb status").error
        assert not [p for p in kernel.descendants() if "from mpnb" in " ".join(p.cmdline())]


@pytest.mark.parametrize("method", METHODS)
def test_a_list_that_the_unloading_cell_deletes_is_freed(method):
    with Kernel(method) as kernel:
        kernel.run("""
            import gc, multiprocessing, weakref
            rows = [{1, 2}]
            row, pool = weakref.ref(rows[0]), multiprocessing.Pool(1)
            assert pool.apply(lambda: len(rows)) == 1
        """)
        kernel.run("del rows\n%unload_ext mpnb")
        kernel.run("gc.collect()\nassert row() is None")


PYTHON_AS_IT_IS = """
import builtins, copyreg, gc, os, signal, sys, warnings
def python_as_it_is():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("__main__", "mpnb"):
            continue
        owners = [module, *(v for v in vars(module).values() if issubclass(type(v), type))]
        for owner in owners:
            for key, value in vars(owner).items():
                if callable(value) or type(value) in (classmethod, staticmethod, property):
                    found[id(owner), key] = f"{name}: {key}", value
    shell = get_ipython()
    lists = [
        sys.meta_path, sys.path_hooks, sys.path, gc.callbacks, shell.ast_transformers,
        shell.input_transformers_cleanup, shell.input_transformers_post, shell.configurables,
        *shell.events.callbacks.values(), *shell.magics_manager.magics.values(),
        shell.kernel.control_handlers.values(), vars(shell.kernel), vars(shell), vars(builtins),
        os.environ.items(), [sys.gettrace(), sys.getprofile(), sys.getrecursionlimit()],
    ]
    return found, [*map(list, lists)]
def same(one, other):  # ipykernel binds some methods afresh for each cell.
    return one is other or (type(one) is type(get_ipython().ev) and one == other)
def is_ours(value):
    function = getattr(value, "__func__", value)
    code = function.__code__ if type(function) is type(is_ours) else None
    return bool(code) and os.path.dirname(sys.modules["mpnb"].__file__) in code.co_filename
"""


@needs_torch
def test_python_is_the_same_after_work_and_an_unload_as_before_the_load():
    with Kernel(load=False) as kernel:
        kernel.run("import concurrent.futures.process, multiprocessing.pool, dill, numpy")
        kernel.run(PYTHON_AS_IT_IS)
        kernel.run("""
            shell, os.environ["KMP_INIT_AT_FORK"] = get_ipython(), "FALSE"  # As joblib will set it.
            shell.run_line_magic("config", ""), shell.kernel.io_loop  # What they add is not ours.
            before, lists_before = python_as_it_is()
        """)
        kernel.run("%load_ext mpnb\n%mpnb method spawn\nimport torch, joblib")
        kernel.run("""
            with multiprocessing.Pool(1) as pool: pool.apply(lambda: numpy.ones(1))
            list(torch.utils.data.DataLoader([1], num_workers=1))
            from mpnb.base.patching import patcher
            assert {"multiprocessing.pool.Pool.map", "importlib._bootstrap._load_unlocked"} <= set(patcher.names())
        """)
        kernel.run("%unload_ext mpnb")
        kernel.run("after, lists_after = python_as_it_is()")
        assert kernel.value("patcher.names()") == []
        assert kernel.value("[name for name, value in after.values() if is_ours(value)]") == []
        changed = "[n for k, (n, v) in before.items() if k in after and not same(after[k][1], v)]"
        assert set(kernel.value(changed)) <= {"inspect: getfile"}  # Which torch replaces.
        different = "[repr(set(map(repr, a)) ^ set(map(repr, b))) for a, b in zip(lists_before, lists_after) if a != b]"
        assert kernel.value(different) == []


def test_a_living_pool_and_a_module_survive_a_reload(kernel):
    kernel.run("%%spawn_safe kept\ndef triple(x): return 3 * x")
    kernel.run("%config Mpnb.sample_retries = 2\n%config Mpnb.stall_after = 'soon'")
    kernel.run("pool = mp.Pool(1, maxtasksperchild=1)\n%reload_ext mpnb")
    assert kernel.run("%config Mpnb.sample_retries").displays == [{"text/plain": "2"}]
    assert kernel.value("pool.map(__import__('kept').triple, [1, 2], 1)") == [3, 6]
    kernel.run("%unload_ext mpnb")
    assert kernel.value("pool.map(triple, [1, 2], 1)") == [3, 6]


def test_cells_that_ran_before_loading_count():
    with Kernel(load=False) as kernel:
        kernel.run("import getpass, multiprocessing\ngetpass.getuser = lambda: 'patched'")
        kernel.run(
            "%load_ext mpnb\nwith multiprocessing.Pool(1) as pool: who = pool.apply(lambda: getpass.getuser())"
        )
        assert kernel.value("who") == "patched"


def test_terminal_ipython(tmp_path):
    script = tmp_path / "cells.ipy"
    script.write_text(
        "%load_ext mpnb\n%mpnb method spawn\nimport multiprocessing\nK = 7\n"
        "with multiprocessing.Pool(1) as pool: pool.apply(lambda: print('from a worker', K))\n%mpnb\n"
    )
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", script]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "from a worker 7" in output and "Pool 1" in output
