"""Chooses how a tensor that is not on the CPU crosses, and on which device it lands.

It runs on both sides. The functions are pure, so that they can be tested without a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from mpnb.serialize.spans import Span, Spans

CUDA_IPC, HOST_COPY = "cuda_ipc", "host_copy"


def transport(
    *,
    platform: str,
    device_type: str,
    from_kernel: bool,
    setting: str,
    renumbered: bool = False,
    handed_over: bool = True,
    is_exportable: Callable[[], bool] = lambda: True,
) -> str:
    """Choose between CUDA IPC and a copy by way of the host.

    IPC can give zeros with no error on Windows and WSL2, raises on Jetson, and needs its sender to
    stay alive. So it is chosen by rule, and never by trying it on a user's tensor.

    IPC also shares, and a tensor that is not `handed_over` must be each worker's own.
    """
    if (
        device_type != "cuda"
        or setting == "host"
        or renumbered
        or not (from_kernel and handed_over)
    ):
        return HOST_COPY
    return CUDA_IPC if setting == "ipc" or (platform == "linux" and is_exportable()) else HOST_COPY


def exportable_memory(backend: str, segments: Callable[[], Iterable[Mapping[str, int]]]) -> Spans:
    """Return the memory that torch's own allocator got from `cudaMalloc`.

    No other memory has an IPC handle.
    """
    spans = Spans()
    for segment in segments() if backend == "native" else ():
        if not segment["is_expandable"]:
            spans.add(Span(segment["address"], segment["address"] + segment["total_size"], None))
    return spans


def landing_index(index: int, sender_sees: str | None, receiver_sees: str | None) -> int:
    """Return the receiver's number for the sender's GPU, given each one's `CUDA_VISIBLE_DEVICES`.

    If the receiver does not see that GPU, the tensor moves to the first one that it does.
    """
    if sender_sees == receiver_sees:
        return index
    sent = [name.strip() for name in sender_sees.split(",")] if sender_sees else []
    physical = sent[index] if index < len(sent) else str(index)
    if receiver_sees is None:
        return int(physical) if physical.isdigit() else 0
    seen = [name.strip() for name in receiver_sees.split(",")]
    return seen.index(physical) if physical in seen else 0
