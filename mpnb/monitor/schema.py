"""The shape of `mpnb.status()`. A test holds `labextension/src/protocol.ts` to it."""

from __future__ import annotations

from typing import Literal, TypedDict

WorkerState = Literal["starting", "idle", "busy", "stalled", "exited", "crashed"]


class Worker(TypedDict):
    pid: int
    name: str
    kind: str
    group: str
    cell: int | None
    state: WorkerState
    task: str | None
    sample: str | None
    busy_seconds: float | None
    tasks_done: int
    cpu_percent: float
    memory_bytes: int
    gpu_memory_bytes: int | None
    exit_code: int | None
    report: str | None


class Tensor(TypedDict):
    path: str
    shape: list[int]
    dtype: str
    bytes: int
    count: int
    direction: Literal["to_worker", "from_worker"]
    source_device: str
    target_device: str
    transport: str


class Finding(TypedDict):
    code: str
    message: str
    fix: str


class Helper(TypedDict):
    pid: int
    role: str
    memory_bytes: int


class Snapshot(TypedDict):
    version: str
    start_method: str
    single_process: bool
    time: float
    workers: list[Worker]
    tensors: list[Tensor]
    findings: list[Finding]
    helpers: list[Helper]
    reusable_bytes: int
    left_running: list[str]
