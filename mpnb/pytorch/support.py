"""What torch adds to the tables of reducers, settings and services."""

from __future__ import annotations

import functools
import io
import operator
from typing import Any

import torch

from mpnb.pytorch import storages, tensors
from mpnb.transfer import reducers, settings
from mpnb.transfer.packer import Packer
from mpnb.workers import surroundings
from mpnb.workers.worker import services


def _generator(_packer: Packer, generator: Any) -> Any:
    if generator is torch.default_generator:
        return getattr, (torch, "default_generator")
    return _make_generator, (str(generator.device), bytearray(generator.get_state().tolist()))


def _make_generator(device: str, state: bytearray) -> Any:
    return torch.Generator(device).set_state(torch.frombuffer(state, dtype=torch.uint8))


def _scripted(_packer: Packer, compiled: Any) -> Any:
    return _load_scripted, (compiled.save_to_buffer(),)


def _load_scripted(data: bytes) -> Any:
    return torch.jit.load(io.BytesIO(data))


def _module(packer: Packer, module: Any) -> Any:
    if "parametrizations" in vars(module).get("_modules", ()):
        return reducers.whole_dictionary(packer, module)
    return NotImplemented


def _optimizer(packer: Packer, optimizer: Any) -> Any:
    if type(optimizer).__getstate__ is torch.optim.Optimizer.__getstate__ and packer.is_state:
        return reducers.whole_dictionary(packer, optimizer)
    return NotImplemented


def _operator(_packer: Packer, op: Any) -> Any:
    name = (
        getattr(op, "_qualified_op_name", None)
        or f"{op._name.partition('.')[0]}.{op._overloadname}"
    )
    return _find_operator, (name.replace("::", "."),)


def _find_operator(path: str) -> Any:
    return operator.attrgetter(path)(torch.ops)


def _read_settings(_: Any) -> dict[str, Any]:
    device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "device": device and str(device.device),
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        "anomaly": (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        "autocast": [
            (kind, str(torch.get_autocast_dtype(kind)).removeprefix("torch."))
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        ],
        "precision": _matmul_precision(),
        "sharing": torch.multiprocessing.get_sharing_strategy(),
        "printing": dict(vars(torch._tensor_str.PRINT_OPTS)),
        "next_hook": torch.utils.hooks.RemovableHandle.next_id,
    }


def _matmul_precision() -> str | None:
    try:
        return str(torch.get_float32_matmul_precision())
    except RuntimeError:  # It was set for one backend, by an assignment, which follows by itself.
        return None


_entered: list[Any] = []


def _apply_settings(_: Any, values: dict[str, Any]) -> None:
    torch.set_default_dtype(getattr(torch, values["dtype"]))
    if values["device"]:
        torch.set_default_device(values["device"])
    if values["inference"]:
        _entered.append(torch.inference_mode())
        _entered[-1].__enter__()
    torch.set_grad_enabled(values["grad"])
    # The public setter would import the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(
        values["deterministic"][0], warn_only=values["deterministic"][1]
    )
    torch.set_anomaly_enabled(*values["anomaly"])
    for kind, dtype in values["autocast"]:
        torch.set_autocast_enabled(kind, True)
        torch.set_autocast_dtype(kind, getattr(torch, dtype))
    if values["precision"] not in (None, _matmul_precision()):
        torch.set_float32_matmul_precision(values["precision"])
    torch.multiprocessing.set_sharing_strategy(values["sharing"])
    vars(torch._tensor_str.PRINT_OPTS).update(values["printing"])
    handles = torch.utils.hooks.RemovableHandle
    handles.next_id = max(
        handles.next_id, values["next_hook"]
    )  # Or a new hook replaces an old one.


@functools.cache
def attach() -> None:
    surroundings.torch_default_threads[:] = [torch.get_num_threads()]
    services["share_by_ipc"] = storages.share_by_ipc
    settings.SETTINGS["torch settings"] = settings.Setting("torch", _read_settings, _apply_settings)
    reducers.extend(
        {
            "torch.Tensor": tensors.reduce_tensor,
            "torch.storage.UntypedStorage": storages.reduce_storage,
            "mpnb.pytorch.storages.Window": lambda packer, window: window.reduce(packer),
            "torch._C.Generator": _generator,
            "torch.jit.ScriptFunction": _scripted,
            "torch.jit._script.ScriptModule": _scripted,
            "torch.nn.modules.module.Module": _module,
            "torch.optim.optimizer.Optimizer": _optimizer,
            "torch._ops.OpOverloadPacket": _operator,
            "torch._ops.OpOverload": _operator,
        }
    )
