"""Copies torch's settings to workers, and installs the reducers and patches of `mpnb.pytorch`."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from mpnb.base import deferred
from mpnb.base.patching import patcher
from mpnb.start import reuse
from mpnb.state.settings import Entries, Setting, Table, accessors, threads
from mpnb.system import Handle, machine
from mpnb.workers import thread_counts

# Each has a `_get_` and a `_set_` in `torch._C`. A version or a build may lack some.
_SWITCHES = (
    "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled",
    "mkldnn_deterministic", "nnpack_enabled", "miopen_immediate", "qengine", "warnAlways",
    "deterministic_fill_uninitialized_memory", "graph_executor_optimize",
    "math_sdp_allow_fp16_bf16_reduction", "cublas_allow_fp16_accumulation",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
)  # fmt: skip
_ATTENTION = "flash", "mem_efficient", "math", "cudnn"
_OLD_PRECISIONS = "float32_matmul_precision", "cudnn_allow_tf32"
_PRECISIONS = [  # The general before the particular, which inherits from it.
    ("generic", "all"),
    *((b, op) for b in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]
_AUTOCAST_DEVICES = "cpu", "cuda", "mps", "xpu"
_METAL_DRIVER = re.compile(r"/System/Library/Extensions/\w*(Metal|MTL)")
_PRINTING = "precision", "threshold", "edgeitems", "linewidth", "sci_mode"

# Each `inference_mode` guard that is entered is kept here and never exited, because it would put
# the old mode back if it were collected.
_entered: list[Any] = []


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _read_device(torch: ModuleType) -> str | None:
    """Return the default device. torch's `get_default_device` can start CUDA to learn the index."""
    modes = torch.overrides._get_current_function_mode_stack()
    devices = [str(mode.device) for mode in modes if type(mode).__name__ == "DeviceContext"]
    return devices[-1] if devices else None


def _apply_device(torch: ModuleType, device: str | None) -> None:
    if device != _read_device(torch):
        torch.set_default_device(device)


def _apply_grad_mode(torch: ModuleType, modes: tuple[bool, bool]) -> None:
    inference, grad = modes
    if inference != torch.is_inference_mode_enabled():
        _entered.append(torch.inference_mode(inference))
        _entered[-1].__enter__()
    torch.set_grad_enabled(grad)


def _read_switches(torch: ModuleType, names: Iterable[str] = _SWITCHES) -> dict[str, object]:
    getters = {name: getattr(torch._C, f"_get_{name}", None) for name in names}
    return {name: getter() for name, getter in getters.items() if getter}


def _put_switch(torch: ModuleType, name: str, value: object) -> None:
    arguments = value if isinstance(value, tuple) else (value,)
    getattr(torch._C, f"_set_{name}")(*arguments)


def _precision(torch: ModuleType, key: Any) -> Any:
    """Read one float32 precision, or return None. An old key is a string, and a new one a pair."""
    # An old getter raises once the new way has been used, and an old version has no new way.
    with contextlib.suppress(RuntimeError, AttributeError):
        if isinstance(key, str):
            return getattr(torch._C, f"_get_{key}")()
        return torch._C._get_fp32_precision_getter(*key)


def _read_precisions(torch: ModuleType) -> dict[object, object]:
    return {key: _precision(torch, key) for key in [*_OLD_PRECISIONS, *_PRECISIONS]}


def _apply_precisions(torch: ModuleType, values: dict[Any, Any]) -> None:
    for key, value in values.items():
        if value in (None, _precision(torch, key)):
            continue
        if isinstance(key, str):
            _put_switch(torch, key, value)
        else:
            torch._C._set_fp32_precision_setter(*key, value)


def _read_autocast(torch: ModuleType) -> dict[str, object]:
    return {
        kind: (torch.is_autocast_enabled(kind), _dtype_name(torch.get_autocast_dtype(kind)))
        for kind in _AUTOCAST_DEVICES
    }


def _put_autocast(torch: ModuleType, kind: str, value: tuple[bool, str]) -> None:
    torch.set_autocast_enabled(kind, value[0])
    torch.set_autocast_dtype(kind, getattr(torch, value[1]))


def _flushes_denormals(_: ModuleType) -> bool:
    return sys.float_info.min / 2 == 0  # It is a flag of the processor, and has no getter.


def _apply_next_hook(torch: ModuleType, number: int) -> None:
    handles = torch.utils.hooks.RemovableHandle
    handles.next_id = max(handles.next_id, number)  # Or a new hook replaces an old one.


SETTINGS: Table = {
    "torch default dtype": Setting(
        "torch",
        lambda m: _dtype_name(m.get_default_dtype()),
        lambda m, name: m.set_default_dtype(getattr(m, name)),
    ),
    "torch default device": Setting("torch", _read_device, _apply_device),
    "torch grad mode": Setting(
        "torch", lambda m: (m.is_inference_mode_enabled(), m.is_grad_enabled()), _apply_grad_mode
    ),
    "torch determinism": Setting(
        "torch",
        lambda m: (
            m.are_deterministic_algorithms_enabled(),
            m.is_deterministic_algorithms_warn_only_enabled(),
        ),
        # The public setter would import the compiler, which takes seconds.
        lambda m, modes: m._C._set_deterministic_algorithms(modes[0], warn_only=modes[1]),
    ),
    "torch anomaly detection": Setting(
        "torch",
        lambda m: (m.is_anomaly_enabled(), m.is_anomaly_check_nan_enabled()),
        lambda m, modes: m.set_anomaly_enabled(*modes),
    ),
    "torch autocast": Entries("torch", _read_autocast, _put_autocast),
    "torch autocast cache": accessors(
        "torch", "is_autocast_cache_enabled", "set_autocast_cache_enabled"
    ),
    "torch float32 precision": Setting("torch", _read_precisions, _apply_precisions),
    "torch backend switches": Entries("torch", _read_switches, _put_switch),
    "torch attention kernels": Entries(
        "torch",
        lambda m: _read_switches(m, (f"{name}_sdp_enabled" for name in _ATTENTION)),
        lambda m, name, is_on: _put_switch(
            m, f"sdp_use_{name.removesuffix('_sdp_enabled')}", is_on
        ),
    ),
    "torch denormals": Setting("torch", _flushes_denormals, lambda m, v: m.set_flush_denormal(v)),
    "torch sparse checks": accessors(
        "torch", "_C._check_sparse_tensor_invariants", "_C._set_check_sparse_tensor_invariants"
    ),
    "torch future flags": Entries(
        "torch",
        lambda m: {n: v for n, v in vars(m.__future__).items() if type(v) is bool},
        lambda m, name, is_on: setattr(m.__future__, name, is_on),
    ),
    "torch sharing strategy": accessors(
        "torch", "multiprocessing.get_sharing_strategy", "multiprocessing.set_sharing_strategy"
    ),
    "torch printing": Entries(
        "torch",
        lambda m: {n: getattr(m._tensor_str.PRINT_OPTS, n) for n in _PRINTING},
        lambda m, name, value: setattr(m._tensor_str.PRINT_OPTS, name, value),
    ),
    "torch threads": threads("torch", lambda _: thread_counts.chosen_for_torch()),
    "torch hook numbers": Setting(
        "torch", lambda m: m.utils.hooks.RemovableHandle.next_id, _apply_next_hook
    ),
}


def _gpu_in_use() -> str | None:
    """Say why this process cannot be reused, if it has used a GPU."""
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized() or torch.xpu.is_initialized():
        return "it has opened a GPU"
    # MPS has no such flag, and even `is_available` would open it. Its driver is loaded only then.
    if sys.platform != "darwin" or not any(map(_METAL_DRIVER.search, machine.loaded_libraries())):
        return None
    # The smallest heap of its allocator is 8 MiB, which is twice this threshold.
    has_heap = torch.backends.mps.is_available() and torch.mps.driver_allocated_memory() > 4 << 20
    return "it has used the GPU" if has_heap else None


def _forget_loader() -> None:
    """Clear what `get_worker_info` returns, as a process is reset.

    torch keeps it in a private variable, but the next worker could see it through that function.
    """
    vars(sys.modules["torch.utils.data._utils.worker"])["_worker_info"] = None


def _close_handle(watchdog: object) -> None:
    """Close a watchdog's handle on Windows. torch leaves that to the end of the process."""
    Handle(getattr(watchdog, "manager_handle", -1)).close()


def _add_reducers() -> None:
    from mpnb.pytorch import support  # It imports torch.
    from mpnb.serialize import reducers

    reducers.extend(support.REDUCERS)


def _install(torch: ModuleType) -> None:
    """Register the reducers, the hooks for reuse, and the patches to `DataLoader`."""

    def wrap(module: str, path: str, replacement: str) -> None:
        patcher.wrap(module, path, deferred.replacement(f"mpnb.pytorch.{replacement}"))

    deferred.when_loaded("the copying of tensors", _add_reducers)
    patcher.insert("the check for torch's GPUs", lambda: reuse.checks, 0, _gpu_in_use)
    patcher.insert("the reset of a loader's worker", lambda: reuse.cleanups, 0, _forget_loader)
    patcher.wrap("torch", "set_num_interop_threads", reuse.irreversibly)
    if sys.platform == "win32":
        patcher.set(torch.utils.data._utils.worker.ManagerWatchdog, "__del__", _close_handle)
    data = "torch.utils.data"
    iterator = "_MultiProcessingDataLoaderIter"
    wrap(f"{data}.dataloader", f"{iterator}.__init__", "loaders:init")
    iterator = "_SingleProcessDataLoaderIter"
    wrap(f"{data}.dataloader", f"{iterator}.__init__", "metering:init_without_workers")
    wrap(f"{data}.dataloader", f"{iterator}._next_data", "metering:next_without_workers")
    wrap(f"{data}._utils.fetch", "_MapDatasetFetcher.fetch", "fetching:fetch_samples")
    for fetcher in "_MapDatasetFetcher", "_IterableDatasetFetcher":
        wrap(f"{data}._utils.fetch", f"{fetcher}.fetch", "fetching:fetch_watching_generators")
    wrap(f"{data}._utils.worker", "ExceptionWrapper.__init__", "fetching:wrap_error")
    wrap("torch.storage", "TypedStorage._new_shared", "fetching:allocate_batch")


def patch() -> None:
    patcher.when_imported("torch", "support for tensors and loaders", _install)
