"""Lists torch's reducers, for both sides, and defines those that are not for tensors or loaders."""

from __future__ import annotations

import importlib
import io
import operator
import sys
from typing import TYPE_CHECKING, Any

import torch

from mpnb.pytorch import persistence, storages, tensors
from mpnb.serialize import reducers
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction

if TYPE_CHECKING:
    from torch.optim import Optimizer


def _generator(_pickler: BasePickler, generator: Any) -> Reduction:
    """Send a generator's state. The default one arrives as the receiver's own default."""
    if generator is torch.default_generator:
        return getattr, (torch, "default_generator")
    return _make_generator, (str(generator.device), bytearray(generator.get_state().tolist()))


def _make_generator(device: str, state: bytearray) -> object:
    return torch.Generator(device).set_state(torch.frombuffer(state, dtype=torch.uint8))


def _scripted(_pickler: BasePickler, compiled: Any) -> Reduction:
    return _load_scripted, (compiled.save_to_buffer(),)


def _load_scripted(data: bytes) -> object:
    return torch.jit.load(io.BytesIO(data))


def _module(pickler: BasePickler, module: object) -> Any:
    """Send a module that has parametrisations, which torch itself refuses to pickle."""
    if "parametrizations" in vars(module).get("_modules", ()):
        return reducers.whole_dictionary(pickler, module)
    return NotImplemented


def _optimizer(pickler: BasePickler, optimizer: Optimizer) -> Any:
    """Send all of an optimiser's attributes as a worker's state: torch's pickle omits some."""
    if type(optimizer).__getstate__ is torch.optim.Optimizer.__getstate__ and pickler.is_state:
        return reducers.whole_dictionary(pickler, optimizer)
    return NotImplemented


def _operator(_pickler: BasePickler, op: Any) -> Reduction:
    """Send one of `torch.ops` by its name."""
    name = (
        getattr(op, "_qualified_op_name", None)
        or f"{op._name.partition('.')[0]}.{op._overloadname}"
    )
    return _find_operator, (name.replace("::", "."), _module_defining(name.partition(".")[0]))


def _module_defining(name: str) -> str | None:
    """Name the module of a library's custom operator, which exists only once that is imported."""
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    module = getattr(getattr(definitions.get(name), "_init_fn", None), "__module__", None) or ""
    return module if module.partition(".")[0] == name.partition("::")[0] else None


def _find_operator(path: str, module: str | None) -> object:
    if module:
        importlib.import_module(module)
    return operator.attrgetter(path)(torch.ops)


REDUCERS: dict[str, reducers.Reducer] = {
    "torch.Tensor": tensors.reduce_tensor,
    "torch.storage.UntypedStorage": storages.reduce_storage,
    "mpnb.pytorch.storages.Window": lambda pickler, window: window.reduce(pickler),
    "torch.utils.data.dataloader.DataLoader": persistence.reduce_loader,
    "torch._C.Generator": _generator,
    "torch.jit.ScriptFunction": _scripted,
    "torch.jit._script.ScriptModule": _scripted,
    "torch.nn.modules.module.Module": _module,
    "torch.optim.optimizer.Optimizer": _optimizer,
    "torch._ops.OpOverloadPacket": _operator,
    "torch._ops.OpOverload": _operator,
}
