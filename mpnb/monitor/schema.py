"""Defines the shape of `mpnb.status()`. A test holds `labextension/src/protocol.ts` to it."""

from __future__ import annotations

from typing import Literal, TypedDict

WorkerState = Literal["starting", "idle", "busy", "stalled", "exited", "crashed"]
JobState = Literal["running", "done", "failed", "stopped"]


class Crash(TypedDict):
    """A worker's `report` in parts."""

    cause: str  # "segmentation fault (SIGSEGV)"
    input: str | None
    line: str | None  # The innermost of the user's: "cell 3, line 2, in f".
    source: str | None
    stack: str
    finding: int | None  # The `id` of the finding that reports it.


class Worker(TypedDict):
    id: int  # A process that is used again keeps its pid, but not this.
    pid: int
    host: str | None  # Its machine, if it is on a cluster.
    name: str
    kind: str
    group: str
    cell: int | None
    job: int | None  # The `id` of the job that it works on, or last did.
    state: WorkerState
    at_breakpoint: bool
    task: str | None
    sample: str | None
    input: str | None  # What it is working on, or died of: "simulate('run-37')", "sample 78".
    item: str | None  # For `fail_item`. None if it has no item that can be failed alone.
    busy_seconds: float | None  # On its task, which may be a chunk of items.
    item_seconds: float | None
    tasks_done: int
    cpu_percent: float
    memory_bytes: int
    gpu_memory_bytes: int | None
    exit_code: int | None
    ending: str | None  # In words: "finished", "stopped by the user", "raised ValueError".
    report: str | None
    crash: Crash | None


class Span(TypedDict):
    """One item, or a run of quick ones. Times are on the clock of the snapshot's `time`."""

    start: float
    end: float | None  # None while it runs.
    count: int
    failed: bool
    input: str | None


class Strip(TypedDict):
    """One worker's recent items of one job, oldest first."""

    worker: int | None  # Its `id`, or None for the kernel.
    name: str
    spans: list[Span]


class SlowSample(TypedDict):
    sample: str
    seconds: float


class Job(TypedDict):
    id: int
    kind: str
    group: str
    cell: int | None
    function: str  # For an epoch, the loader's variable.
    unit: Literal["items", "batches"]
    state: JobState
    in_kernel: bool
    done: int  # Not counting those that failed.
    restored: int  # Of those, how many came from a checkpoint.
    failed: int
    total: int | None
    rate: float | None  # Items or batches a second.
    eta_seconds: float | None
    waiting_share: float | None
    started: float
    ended: float | None
    strips: list[Strip]
    slowest: list[SlowSample]  # The slowest first.


class Tensor(TypedDict):
    path: str
    owner: str
    shape: list[int]
    dtype: str
    bytes: int
    count: int
    direction: Literal["to_worker", "from_worker"]
    source_device: str
    target_device: str
    transport: str


class CutTensors(TypedDict):
    """The totals for those of one owner's tensors that have no row."""

    owner: str
    direction: Literal["to_worker", "from_worker"]
    count: int
    bytes: int


class Finding(TypedDict):
    id: int
    code: str
    message: str
    fix: str
    time: float
    active: bool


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
    jobs: list[Job]
    tensors: list[Tensor]
    tensors_cut: list[CutTensors]
    findings: list[Finding]
    helpers: list[Helper]
    reusable_bytes: int
    left_running: list[str]
