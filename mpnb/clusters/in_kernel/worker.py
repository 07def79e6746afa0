"""Starts a worker on a cluster, and keeps the kernel's record of it."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import os
import time
from typing import Any, Literal, cast

from mpnb.base.host import host
from mpnb.base.options import options
from mpnb.clusters.in_kernel.process import RemoteProcess
from mpnb.namespace import scripts
from mpnb.start.in_kernel import popen
from mpnb.state import other_picklers
from mpnb.system import Channel, Child, Handle
from mpnb.workers import crash, environment
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Usage, Worker
from mpnb.workers.messages import StartupData

LOST = "lost machine"  # A value of `Worker.ended_by`.


class RemoteWorker(Worker):
    """A worker whose process is on a cluster."""

    def __init__(self, name: str, group: Group, remote: RemoteProcess) -> None:
        self.host, self.remote = remote.machine.host, remote
        child, control = cast(Child, remote), cast(Channel, remote.control)
        super().__init__(name, group, child, control, remote.slot, None)
        self.streams, self.work = list(remote.streams), cast(Channel, remote.work)

    @property
    def usage(self) -> Usage:
        return self.remote.usage

    def nudge(self, request: Literal["stack", "interrupt"]) -> None:
        self.remote.signal(request)

    def ask_for_stack(self) -> None:
        self.remote.stacks.clear()
        self.nudge("stack")

    def stack(self, deadline: float | None = None) -> str:
        """Return the worker's stack. With no `deadline`, wait until it comes or the worker ends.

        A slot that has stood still may only mean a machine that is cut off. So a timeout, which
        asks for the stack, is not put down to the item until the machine has answered.
        """
        if deadline is None:
            self.ask_for_stack()
        remote = self.remote
        while not remote.stacks and time.monotonic() < (deadline or float("inf")):
            if remote.wait(0.005) is not None:
                break
        return crash.stack_text("".join(remote.stacks.copy()))

    def _after_exit(self, exit_code: int) -> None:
        if self.remote.is_lost:
            self.ended_by = self.ended_by or LOST
        super()._after_exit(exit_code)

    def _last_traces(self, exit_code: int, group: Group) -> tuple[str, str, str]:
        ending = self.remote.ending
        assert ending
        return ending.dump, ending.finding, ending.cause


class RemotePopen(popen.Popen):
    """Starts a pool's worker on a machine. `index` is its place among that pool's there."""

    def __init__(
        self,
        process: Any,
        group: Group,
        index: int,
        variables: dict[str, str],
        remote: RemoteProcess,
    ) -> None:
        vars(process).pop("_Popen", None)
        package, theirs = popen.package_of(process), remote.machine.description
        # The kernel's own key opens its managers, and its folder is of no use there.
        key = multiprocessing.process.AuthenticationString(os.urandom(32))  # type: ignore[attr-defined]
        process._config = {"authkey": key, "semprefix": "/mp", "daemon": process.daemon}
        preparation = popen.preparation_for(package, process) | {
            "authkey": bytes(key),
            "sys_path": theirs.path,
            "dir": theirs.working_folder,
            "orig_dir": theirs.working_folder,
            "start_method": "spawn",
        }
        ours, process._parent_pid = process._parent_pid, theirs.pid
        try:
            snapshot, pickle_key = popen.snapshot_for(process, group)
        finally:
            process._parent_pid = ours
        settings = environment.for_cluster(index, variables)
        contents = {key: pickled.contents for key, pickled in snapshot.pickles.items()}
        script = scripts.running()
        remote.start(settings.variables | {"PYTHONHASHSEED": settings.hash_seed})
        worker = RemoteWorker(process.name, group, remote)
        slot, work = Handle(-1), Handle(-1)  # The agent sends the real ones in their places.
        startup = StartupData(
            package, group.kind, theirs.pid, preparation, options, settings, slot,
            remote.dump_path, work, {}, snapshot.manifest, contents, pickle_key,
            script.heading if script else None, other_picklers.dills_main(), host.front_end,
            theirs.folder,
        )  # fmt: skip
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(remote.kill)
            worker.attend([startup], snapshot)
            on_failure.pop_all()
        group.started += 1
        self.method, self.worker, self.work = group.method, worker, worker.work
        self.pid, self.sentinel, self._child = remote.pid, remote.sentinel, worker.child
