"""The values of `%config Mpnb`, as plain data that a worker can hold without IPython."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Options:
    """One field for each setting, with its default."""

    warm_start: bool | str = True
    device_transport: str = "auto"
    threads_per_worker: int | None = None
    worker_devices: list[str] = field(default_factory=list)
    start_timeout: float | None = None
    stall_after: float = 60
    sample_retries: int = 0
    skip_bad_samples: bool = False
    auto_show: bool = False
    reuse_workers: bool = True
    task_timeout: float | None = None
    replace_crashed_workers: bool = False
    joblib: bool = True
    progress: bool = True


options = Options()
