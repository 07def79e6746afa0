"""Decides where a new pool's workers run: on this machine, or on the cluster of an open block."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Protocol

from mpnb.base.host import host
from mpnb.pools.in_kernel.scheduler import Scheduler
from mpnb.pools.protocol import Initializer
from mpnb.workers.group import Group


class Cluster(Protocol):
    """What a pool uses of an `OpenCluster`, which is in a higher layer."""

    @property
    def threads(self) -> int: ...

    def scheduler(
        self,
        group: Group,
        make_process: Callable[..., BaseProcess],
        initializer: Initializer,
        tasks_per_worker: int | None,
    ) -> Scheduler: ...


# Each open `mpnb.cluster` block, innermost last, with the thread that entered it.
blocks: list[tuple[Cluster, int]] = []
if sys.platform != "win32":
    os.register_at_fork(after_in_child=blocks.clear)


def current_cluster() -> Cluster | None:
    return host.innermost(blocks)


def scheduler_for(
    group: Group,
    make_process: Callable[..., BaseProcess],
    initializer: Initializer,
    tasks_per_worker: int | None,
) -> Scheduler:
    cluster = current_cluster()
    make = cluster.scheduler if cluster else Scheduler
    return make(group, make_process, initializer, tasks_per_worker)
