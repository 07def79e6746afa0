"""Sends the memory behind a tensor: shared, copied, or lent by CUDA IPC.

It runs on both sides. `transport` chooses the way, by where the storage is and what message it is
in, and `reduce_storage` carries it out:

    on the CPU, and in shared memory already               shared
    on the CPU, handed over in a task or by the kernel     moved to shared memory, as torch does
      on a queue
    on the CPU otherwise: globals, datasets, results       copied
    on a device                                            CUDA IPC, or a copy by way of the
                                                           host: see `devices.transport`

Shared means that each side sees the other's writes. A copy is the receiver's own, however it
travels: in the pickle if it is small, and otherwise in a block of shared memory that the receiver
maps (see `mpnb.serialize.blocks`). So a copy outlives its sender, and the sender's storage is never
moved. A loader's worker collates a large batch straight into such a block (`new_block`), which
saves copying it.

A storage that `tensors` has marked with `pickler.mark`, such as a gradient's, is never moved to
shared memory.
"""

from __future__ import annotations

import errno
import os
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from mpnb.base.errors import TransferError, message, one_line
from mpnb.base.host import host
from mpnb.base.options import options
from mpnb.base.warning_filters import warning_ignored
from mpnb.pytorch import devices
from mpnb.serialize import arrays, blocks, loans
from mpnb.serialize.base_pickler import BasePickler, Route
from mpnb.serialize.calls import Call, Reduction
from mpnb.serialize.locating import require_same_machine
from mpnb.serialize.spans import LARGE, Span, Spans
from mpnb.system import Handle, create_memory, machine, map_memory
from mpnb.workers import crash

COPY, SHARED = "copy", "shared_memory"
SMALL = 128 << 10  # Bytes. A smaller storage is worth neither a window nor a block of its own.
# A queue's items must fit in its pipe, or a process that put one could not end until it was read.
_PIPE_ROOM = 32768 if sys.platform == "linux" else 4096


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def transport(pickler: BasePickler, storage: UntypedStorage) -> str:
    """Name the way in which a storage crosses.

    `copy` here covers the large copies from a worker that travel in shared memory.
    """
    if storage.device.type != "cpu":
        return _device_transport(pickler, storage)
    if not storage.nbytes():
        return COPY
    if storage.is_shared() and _can_be_shared_again(storage):
        return SHARED
    if pickler.is_remote:
        return COPY
    is_message = pickler.route is Route.TASK or (pickler.is_queue_item and not host.in_worker)
    is_argument = is_message and pickler.hands_over
    return SHARED if is_argument and not pickler.is_marked(storage) else COPY


def _exportable_memory() -> Spans:
    return devices.exportable_memory(torch.cuda.get_allocator_backend(), torch.cuda.memory_snapshot)


def _device_transport(pickler: BasePickler, storage: UntypedStorage) -> str:
    """Gather the facts that `devices.transport` chooses by."""

    def is_exportable() -> bool:
        spans, address = pickler.once(_exportable_memory, _exportable_memory), storage.data_ptr()
        return spans.holding(address, address + storage.nbytes()) is not None

    if pickler.is_remote:
        return devices.HOST_COPY
    return devices.transport(
        platform=machine.platform_kind(),
        device_type=storage.device.type,
        from_kernel=not host.in_worker,
        setting=options.device_transport,
        renumbered=bool(options.worker_devices),
        handed_over=pickler.hands_over,
        is_exportable=is_exportable,
    )


def _uses_descriptors() -> bool:
    return bool(torch.multiprocessing.get_sharing_strategy() == "file_descriptor")


def _can_be_shared_again(storage: UntypedStorage) -> bool:
    """Whether a storage that calls itself shared really is.

    A file mapped privately by `from_file` also calls itself shared.
    """
    if storage.filename or not _uses_descriptors():
        return True
    try:
        return bool(storage._get_shared_fd() >= 0)
    except RuntimeError:  # It was shared under the other strategy.
        return True


def reduce_storage(pickler: BasePickler, storage: UntypedStorage) -> Reduction:
    """Reduce a whole storage. A dry run only adds up the bytes that would be copied."""
    if storage.device.type == "meta":
        return _make_meta, (storage.nbytes(),)
    how = transport(pickler, storage)
    if how == SHARED:
        require_same_machine()
    if pickler.dry:
        pickler.size += storage.nbytes() * (how != SHARED)
        return tuple, ()
    if (how == devices.CUDA_IPC and storage.nbytes()) or (how == SHARED and pickler.local):
        return loans.lend(pickler, storage, _share_by_ipc).reduction
    if how == SHARED:
        return _share(pickler, storage)
    return Window(storage, 0, storage.nbytes()).reduce(pickler)


def _make_meta(size: int) -> UntypedStorage:
    return torch.UntypedStorage(size, device="meta")


def _share_by_ipc(storage: UntypedStorage, _pid: int) -> Call:
    """Make an IPC handle for one borrower.

    torch counts each handle's users, so every worker needs one made for it.
    """
    return Call(_open_ipc, reductions.reduce_tensor(as_bytes(storage)))


def _open_ipc(reduction: Any) -> object:
    return reduction[0](*reduction[1]).untyped_storage()


def _share(pickler: BasePickler, storage: UntypedStorage) -> Reduction:
    """Reduce a CPU storage so that both sides use the same memory, moving it there if need be."""
    size = storage.nbytes()
    if not storage.is_shared() and (usage := machine.shared_memory()) and usage[1] < size:
        crash.note_shared_memory_full()  # To fill it would be a bus error, in the kernel.
        raise OSError(errno.ENOSPC, "/dev/shm has no room for it")
    pickler.kept.append(storage)
    if storage.filename and os.path.isfile(storage.filename):
        return torch.UntypedStorage.from_file, (os.path.abspath(storage.filename), True, size)
    if not _uses_descriptors():
        if not pickler.is_state:
            return tuple(reductions.reduce_storage(storage))
        return _open_by_name, (storage._share_filename_cpu_(),)
    descriptor, _ = storage._share_fd_cpu_()
    reductions.shared_cache[reductions.fd_id(descriptor)] = reductions.StorageWeakRef(storage)
    lent = pickler.lend(Handle.duplicate(descriptor))
    return reductions.rebuild_storage_fd, (torch.UntypedStorage, lent, size)


def _open_by_name(address: tuple[object, ...]) -> UntypedStorage:
    return torch.UntypedStorage._new_shared_filename_cpu(*address)


class Window(NamedTuple):
    """A range of a storage's bytes, which arrives as a storage of its own."""

    storage: UntypedStorage
    start: int
    end: int

    def reduce(self, pickler: BasePickler) -> tuple[object, ...]:
        """Reduce to a copy of these bytes."""
        storage, size = self.storage, self.end - self.start
        if storage.device.type != "cpu":
            on_host = as_bytes(storage)[self.start : self.end].cpu().untyped_storage()
            copy = Call(*_flat(Window(on_host, 0, size).reduce(pickler)))
            return _to_device, (copy, str(storage.device), visible_devices())
        address = storage.data_ptr() + self.start
        if pickler.is_state and size and not storage.resizable():  # It may be an array's memory.
            end = address + size
            span = arrays.shared_holder(pickler, address, end) or pickler.span_holding(address, end)
            if span and span.holder is not storage:
                return _over, (span.holder, address - span.start, size)
            pickler.spans.add(Span(address, end, storage))
        if (  # It came from `new_block`, so its memory is already fit to send.
            (block := getattr(storage, "_mpnb_block", None))
            and size == storage.nbytes()
            and not pickler.is_state
        ):
            return _over, (
                Call(map_memory, pickler.lend(Handle.duplicate(block.value)), size),
                0,
                size,
            )
        block = blocks.block(pickler, storage, address, size, inline_limit(pickler))
        if isinstance(block, bytearray):
            pickler.inline += size
            return _copy_of, (block,)
        return _over, (block, 0, size)


def _flat(reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turn `(function, arguments)` into the arguments of a `Call`."""
    return reduction[0], *reduction[1]


def inline_limit(pickler: BasePickler) -> int:
    """Return the size from which a copy goes in shared memory and not in the pickle."""
    if pickler.is_state:
        return LARGE
    return max(1, _PIPE_ROOM - pickler.inline) if pickler.is_queue_item else SMALL


def _copy_of(data: bytearray) -> object:
    if not data:
        return torch.UntypedStorage(0, device="cpu")
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()


def _over(holder: object, offset: int, size: int) -> UntypedStorage:
    """Make a storage over part of another object's memory, without copying it."""
    buffer = arrays.as_buffer(holder)
    with warning_ignored("The given buffer is not writable"):  # It may be a read-only mapping.
        return torch.frombuffer(
            buffer, dtype=torch.uint8, count=size, offset=offset
        ).untyped_storage()


def visible_devices() -> str | None:
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def landing_device(name: str, sender_sees: str | None) -> torch.device:
    """Return this process's name for the device that the sender called `name`."""
    device = torch.device(name)
    if device.type == "cuda" and options.worker_devices:
        return torch.device(
            "cuda", devices.landing_index(device.index, sender_sees, visible_devices())
        )
    return device


def move(tensor: Tensor, name: str, sender_sees: str | None) -> Tensor:
    """Put a tensor that has arrived on the host back on its device."""
    try:
        return tensor.to(landing_device(name, sender_sees))
    except Exception as error:
        side = "worker" if host.in_worker else "notebook"
        headline = f"A tensor on {name} cannot arrive: the {side} does not have that device."
        fix = "call .cpu() on it first, or set the device up in a %%spawn_safe --setup cell"
        raise TransferError(message(headline, because=one_line(error), to_fix_it=fix)) from None


def _to_device(on_host: UntypedStorage, name: str, sender_sees: str | None) -> UntypedStorage:
    return move(as_bytes(on_host), name, sender_sees).untyped_storage()


def new_block(size: int) -> UntypedStorage:
    """Make a storage that a worker can send with no copy, if shared memory can be had."""
    try:
        handle = create_memory(size)
        storage = _over(map_memory(handle, size), 0, size)
    except OSError:
        return torch.UntypedStorage(size, device="cpu")
    storage._mpnb_block = handle
    return storage
