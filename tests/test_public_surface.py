"""All that has been released. A name may be added here, and never taken away."""

import inspect
import pickle
import subprocess
import sys
import typing

import pytest

import mpnb
from mpnb.ipython.config import Mpnb
from mpnb.monitor import schema

SIGNATURES = {
    "checkpoint": "(path, on_change='error')",
    "cluster": "(client=None)",
    "dashboard": "()",
    "enable": "(**settings)",
    "launch": "(fn, /, *args, nprocs=None, nnodes=1, node_rank=None, rdzv_endpoint=None, rdzv_id='none', rdzv_timeout=600, max_restarts=0)",
    "load_ipython_extension": "(shell)",
    "partial_results": "(running=None)",
    "single_process": "(on=True)",
    "status": "()",
    "unload_ipython_extension": "(shell)",
    "why": "(obj, name=None)",
}
ERRORS = {
    "TaskTimeout": (TimeoutError,),
    "TransferError": (pickle.PicklingError, TypeError),
    "WorkerCrash": (RuntimeError,),
}
# The default, then other values that are taken.
SETTINGS = {
    "warm_start": [True, False, "spares"],
    "device_transport": ["auto", "host", "ipc"],
    "threads_per_worker": [None, 2],
    "worker_devices": [[], ["0", "1"]],
    "start_timeout": [None, 1.5],
    "stall_after": [60, 0.5],
    "sample_retries": [0, 3],
    "skip_bad_samples": [False, True],
    "auto_show": [False, True],
    "reuse_workers": [True, False],
    "task_timeout": [None, 2.5],
    "replace_crashed_workers": [False, True],
    "joblib": [True, False],
    "progress": [True, False],
}
FIELDS = {
    schema.Snapshot: "version start_method single_process time workers tensors findings helpers reusable_bytes left_running jobs tensors_cut",
    schema.Worker: "pid name kind group cell state task sample busy_seconds tasks_done cpu_percent memory_bytes gpu_memory_bytes exit_code report id job input item item_seconds ending crash at_breakpoint host",
    schema.Tensor: "path shape dtype bytes count direction source_device target_device transport owner",
    schema.Job: "id kind group cell function unit state in_kernel done restored failed total rate eta_seconds waiting_share started ended strips slowest",
    schema.Finding: "code message fix id time active",
    schema.Helper: "pid role memory_bytes",
}
MAGICS = [
    "%mpnb",
    "%mpnb help",
    "%mpnb status",
    "%mpnb method",
    "%mpnb method spawn",
    "%mpnb single",
    "%mpnb single on",
    "%mpnb single off",
    "%mpnb why abs",
    "%mpnb stacks",
    "%mpnb stop",
    "%mpnb doctor",
    "%%background\npass",
    "%mpnb wait",
    "%%checkpoint file --keep\npass",
    "%%single_process\npass",
    "%%spawn_safe\npass",
    "%%spawn_safe named --setup\npass",
    "%reload_ext mpnb",
]
COMMANDS = {
    "": "--version demo check doctor run export autoload",
    "demo": "--lab first_fix digits device_tensors crash stuck_cell model_service ddp sweep",
    "check": "NOTEBOOK --run --timeout --json",
    "doctor": "--full",
    "run": "FILE ARG",
    "export": "NOTEBOOK -o",
    "autoload": "on off",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_functions(name):
    parameters = inspect.signature(getattr(mpnb, name)).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


def test_errors_and_no_unlisted_name():
    assert all(issubclass(getattr(mpnb, n), base) for n, bases in ERRORS.items() for base in bases)
    assert set(mpnb.__all__) <= {*SIGNATURES, *ERRORS}


def test_what_exported_scripts_call():
    released = "background capture cd cell checkpoint cluster command end env matplotlib may_fail pip run_async run_with shell shell_output single_process spawn_safe time timeit unload writefile"
    assert all(callable(getattr(mpnb.script, name)) for name in released.split())


def test_snapshot_fields():
    assert all(
        set(FIELDS[record].split()) <= set(typing.get_type_hints(record)) for record in FIELDS
    )


def test_settings(kernel):
    assert set(Mpnb.class_own_traits(config=True)) == set(SETTINGS)
    for name, (default, *others) in SETTINGS.items():
        read = f"get_ipython().run_line_magic('config', 'Mpnb.{name}')"
        assert kernel.value(read) == default
        for value in [*others, default]:
            kernel.run(f"%config Mpnb.{name} = {value!r}")
            assert kernel.value(read) == value


def test_magics_and_the_report_of_why(kernel):
    for cell in MAGICS:
        kernel.run(cell)
    assert (
        "no command" not in (told := kernel.finish(kernel.start("%mpnb debug"))).error + told.output
    )
    assert {"rows", "bytes", "problems"} <= set(kernel.value("dir(mpnb.why(abs))"))


@pytest.mark.parametrize("command", COMMANDS)
def test_command_line(command):
    arguments = [sys.executable, "-m", "mpnb", *command.split(), "--help"]
    text = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert all(word in text for word in [f"usage: mpnb {command}", *COMMANDS[command].split()])
