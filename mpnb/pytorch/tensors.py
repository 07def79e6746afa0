"""Pickles a tensor with its values, layout, views, class, attributes and gradient.

It runs on both sides, in whichever thread is packing. torch's own reducer for multiprocessing moves
every tensor to shared memory, so a worker's write to a global would reach the notebook, which under
fork it does not. And a plain pickle of one row takes the whole storage along. So a tensor is sent
in three layers:

    _make(class, data, requires_grad), then _fill(extras)   attributes, gradient and hooks
      data = _view(storage, dtype, offset, shape, stride)   or the parts of a sparse tensor
        storage = the whole of it, or a `Window` on it      `storages` decides how it travels

What must always hold:

- Tensors that share a storage in a worker's state share one when they arrive. The storage is an
  object of its own in the pickle, so pickle's memo sees to that.
- In any other message, a copied view of a large storage takes only the bytes that it needs.
  If such views overlap, the pickler notices from `pickler.views`, and packs again with a
  `pickler.plan` that gives them one window.
- The autograd graph never crosses. In a worker's state, a tensor that had one raises if a
  gradient reaches it, so that none is dropped in silence.

Each crossing is also counted in the kernel, for the dashboard's table of tensors.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from mpnb.base import crossings
from mpnb.base.errors import TransferError
from mpnb.base.host import host
from mpnb.base.options import options
from mpnb.pools.in_worker import lost_changes
from mpnb.pytorch import devices, storages
from mpnb.serialize import paths
from mpnb.serialize.base_pickler import BasePickler, Route
from mpnb.serialize.calls import NOT_IMPLEMENTED, Call, Reduction
from mpnb.serialize.spans import LARGE

_WITHOUT_STORAGE = ("lazy", "xla")
# A subclass with any other `__reduce_ex__` pickles itself.
_STOCK = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
# Objects searched for a tensor's name. The first search spares long lists; a module is about 15.
_SEARCHES = 2000, 30_000


def reduce_tensor(pickler: BasePickler, tensor: Tensor) -> Reduction:
    """Reduce a tensor, unless its class has its own way of pickling or of dispatch."""
    kind = type(tensor)
    if (
        kind.__reduce_ex__ not in _STOCK
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        return NOT_IMPLEMENTED
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
            return tuple(tensor.detach().__reduce_ex__(2))
        data, how = _values(pickler, tensor)
        extras = _extras(pickler, tensor)
        if how and not (pickler.dry or pickler.local):
            extras["crossing"] = _note_crossing(pickler, tensor, how)
        if pickler.is_remote and pickler.hands_over and pickler.route is Route.TASK:
            extras["would_be_shared"] = True
        extras = {name: value for name, value in extras.items() if value is not None}
        return _make, (kind, data, tensor.requires_grad), extras or None, None, None, _fill


def _values(pickler: BasePickler, tensor: Tensor) -> tuple[Call, str | None]:
    """Return a call that makes a plain tensor with the same values, and its transport's name."""
    if tensor.layout is not torch.strided:
        return _sparse(tensor.detach()), None
    if tensor.device.type in _WITHOUT_STORAGE:
        on_host = tensor.detach().cpu()
        pickler.mark(on_host.untyped_storage())
        where = str(tensor.device), storages.visible_devices()
        return Call(storages.move, _strided(pickler, on_host)[0], *where), devices.HOST_COPY
    return _strided(pickler, tensor)


def _sparse(tensor: Tensor) -> Call:
    """Return a call that rebuilds a sparse tensor from its parts, each a tensor itself."""
    if tensor.layout is torch.sparse_coo:
        parts = tensor._indices(), tensor._values(), tensor.shape, tensor.is_coalesced()
        return Call(_make_coordinates, *parts)
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    compressed = tensor.crow_indices() if by_rows else tensor.ccol_indices()
    plain = tensor.col_indices() if by_rows else tensor.row_indices()
    return Call(_make_compressed, compressed, plain, tensor.values(), tensor.shape, tensor.layout)


def _make_coordinates(
    indices: object, values: object, shape: tuple[int, ...], coalesced: bool
) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=False
    )


def _make_compressed(
    compressed: object, plain: object, values: object, shape: tuple[int, ...], layout: object
) -> Tensor:
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, check_invariants=False
    )


def _strided(pickler: BasePickler, tensor: Tensor) -> tuple[Call, str | None]:
    """Do as `_values` does for an ordinary tensor, sending no more of its storage than needed."""
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    how = None if tensor.is_meta else storages.transport(pickler, storage)
    size = storage.nbytes()
    if how in (storages.COPY, devices.HOST_COPY) and not pickler.is_state:
        if size > storages.SMALL:  # One row of a dataset must not take all the others along.
            item = tensor.element_size()
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            # The range of bytes from its first element to its last.
            start, end = offset * item, (offset + (last + 1 if tensor.numel() else 0)) * item
            own = tensor.numel() * item
            # A view such as a column spans far more than it holds, so only its values are sent.
            if id(storage) not in pickler.plan and end - start > max(LARGE, 16 * own):
                compact = tensor.detach().clone(memory_format=torch.contiguous_format)
                pickler.mark(compact.untyped_storage())
                return _strided(pickler, compact)
            if 2 * (end - start) > size:  # It spans most of the storage, so send it all.
                start, end = 0, size
            pickler.views.setdefault(id(storage), []).append((start, end, own))
            start, end = pickler.plan.get(id(storage), (start, end))
            start -= start % 16  # So that views of every dtype have whole offsets.
            if end - start < size:
                window = storages.Window(storage, start, end)
                storage = (
                    pickler.once(storage, lambda: window) if id(storage) in pickler.plan else window
                )
                offset, size = offset - start // item, end - start
        if how == storages.COPY and size >= storages.inline_limit(pickler) and host.in_worker:
            how = storages.SHARED  # Only for the record: the copy travels in shared memory.
    layout = tensor.dtype, offset, tuple(tensor.shape), tensor.stride()
    return Call(_view, storage, *layout, tensor.is_conj(), tensor.is_neg()), how


def _outside_inference_mode() -> Any:
    """Suspend inference mode, so that a tensor unpacked within it is still an ordinary one."""
    return (
        torch.inference_mode(False)
        if torch.is_inference_mode_enabled()
        else contextlib.nullcontext()
    )


def _view(
    storage: UntypedStorage,
    dtype: object,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    conj: bool,
    neg: bool,
) -> object:
    """Lay a tensor over a storage that has arrived."""
    with _outside_inference_mode():
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(
            storage, offset, shape, stride
        )
    if conj:
        torch._C._set_conj(tensor, True)
    if neg:
        torch._C._set_neg(tensor, True)
    return tensor


def _make(kind: type, data: Any, requires_grad: bool) -> Tensor:
    """Give a plain tensor its class and its `requires_grad`."""
    with _outside_inference_mode():
        if kind is not torch.Tensor:
            return torch.Tensor._make_subclass(kind, data, requires_grad)
        return data.requires_grad_() if requires_grad else data


def _extras(pickler: BasePickler, tensor: Tensor) -> dict[str, object]:
    """Collect what `_fill` sets once the tensor exists. A value of None is not sent."""
    extras = {"attributes": torch._utils._get_obj_state(tensor) or None}
    if (tensor.is_leaf or tensor.retains_grad) and (grad := tensor.grad) is not None:
        if grad.layout is torch.strided and grad.device.type == "cpu":
            pickler.mark(grad.untyped_storage())  # Workers must not add into the notebook's.
        extras["grad"] = grad
    if pickler.is_state and tensor.requires_grad:
        extras["hooks"] = tensor._backward_hooks or None
        extras["late_hooks"] = getattr(tensor, "_post_accumulate_grad_hooks", None) or None
        extras["has_graph"] = None if tensor.is_leaf else True
    return extras


def _refuse_backward(_grad: object) -> None:
    raise TransferError(
        "A gradient reached a tensor that was computed in the notebook, and the graph behind it "
        "cannot cross to a worker. Compute it in the worker, or detach() it."
    )


def _fill(tensor: Tensor, extras: dict[str, Any]) -> None:
    """Set a tensor's extras, as the state setter of its pickle."""
    if "attributes" in extras:
        torch._utils._set_obj_state(tensor, extras["attributes"])
    if "grad" in extras:
        tensor.grad = extras["grad"]
    if "hooks" in extras:
        tensor._backward_hooks = extras["hooks"]
    if "late_hooks" in extras:
        tensor._post_accumulate_grad_hooks = extras["late_hooks"]
    if "has_graph" in extras:
        tensor.register_hook(_refuse_backward)
    if "would_be_shared" in extras and host.on_cluster and not tensor.is_inference():
        lost_changes.copied_tensors.append((tensor, tensor._version))
    if "crossing" in extras and not host.in_worker:
        crossing = crossings.Crossing(*extras["crossing"])
        with torch._C.DisableTorchFunctionSubclass():
            crossings.record(crossing._replace(target_device=str(tensor.device)))


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), torch.Tensor)


class _Names:
    """Finds the owner and path of each tensor in one message, searching only as far as needed."""

    def __init__(self, roots: paths.Roots) -> None:
        self._trails = (t for most in _SEARCHES for t in paths.walk(roots, most, _is_tensor))
        self._found: dict[int, paths.Trail] = {}
        self._unknown = roots[0][0], f"{roots[0][0]}…"
        self.gradients: dict[int, tuple[str, str]] = {}

    def of(self, tensor: Tensor) -> tuple[str, str]:
        if id(tensor) in self.gradients:
            return self.gradients[id(tensor)]
        while id(tensor) not in self._found:
            if (trail := next(self._trails, None)) is None:
                return self._unknown
            if _is_tensor(trail[1]):
                self._found.setdefault(id(trail[1]), trail)
        root = trail = self._found[id(tensor)]
        while root[2]:
            root = root[2]
        return root[0], paths.text_of(trail)


def _note_crossing(pickler: BasePickler, tensor: Tensor, how: str) -> tuple[object, ...] | None:
    """Arrange for a tensor's entry among the `crossings`.

    The kernel keeps those, so in a worker this returns the entry, for the tensor to carry.
    """
    if host.in_worker and pickler.downward:
        return None
    names: _Names = pickler.once(_Names, lambda: _Names(pickler.roots()))
    owner, path = names.of(tensor)
    if tensor.is_leaf and tensor.grad is not None:
        names.gradients[id(tensor.grad)] = owner, f"{path}.grad"
    source = target = str(tensor.device)
    if tensor.is_cuda and options.worker_devices:
        target = "cuda:0"
    direction: crossings.Direction = "from_worker" if host.in_worker else "to_worker"
    size = tensor.numel() * tensor.element_size()
    dtype = str(tensor.dtype).removeprefix("torch.")
    shape = tuple(tensor.shape)
    entry = crossings.Crossing(path, shape, dtype, size, direction, source, target, how, owner)
    if host.in_worker:
        return tuple(entry)
    pickler.on_packed.append(lambda: crossings.record(entry))
    if source != "cpu" and pickler.is_state and id(tensor) not in names.gradients:
        pickler.note_device_tensor(path)
    return None
