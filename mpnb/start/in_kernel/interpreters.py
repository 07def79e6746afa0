"""Starts new interpreters, and keeps the kernel's record of those that import ahead of time.

Every interpreter comes from `start_cold` and begins in `mpnb.entry`, whether it is to be a worker
at once, a spare or the template.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import threading
import warnings
from multiprocessing import spawn
from typing import ClassVar, NamedTuple

from mpnb.base import log, threads
from mpnb.base.host import without_debugger
from mpnb.base.messages import Message
from mpnb.channel import messaging
from mpnb.start import template
from mpnb.state import surroundings
from mpnb.state.containers import packed
from mpnb.state.modules import comparison, import_hook, outlines
from mpnb.system import (
    HUNG_UP,
    Channel,
    Child,
    Handle,
    machine,
    output_pipe,
    quick_imports,
    start_python,
)
from mpnb.system.janitor import janitor, python_command
from mpnb.system.starts import starting
from mpnb.workers import environment
from mpnb.workers.in_kernel.worker import living
from mpnb.workers.messages import (
    BecomeTemplate,
    CompareImports,
    Fork,
    ImportsCompared,
    Preload,
    Preloaded,
)

_PATIENCE = 5.0  # Seconds, for a template that has stopped answering.


class Started(NamedTuple):
    """A process that is waiting for its `StartupData`."""

    child: Child
    channel: Channel
    output: list[Handle]


def pipes(count: int) -> tuple[list[Handle], list[Handle]]:
    """Make pipes for a worker's output. Returns their readers, then their writers."""
    pairs = [output_pipe() for _ in range(count)]
    return [reader for reader, _ in pairs], [writer for _, writer in pairs]


def start_cold(*, own_output: bool = True) -> Started:
    """Start a new interpreter. Without `own_output`, it shares this process's streams."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command = python_command("mpnb.entry", os.fsdecode(spawn.get_executable()), *flags)
    with starting, without_debugger():
        channel, theirs = Channel.pair()
        readers, writers = pipes(2 if own_output else 0)
        try:
            child = start_python(command, environment.interpreter_environment(), theirs, writers)
        finally:
            for handle in theirs, *writers:
                handle.close()
    channel.peer = child.pid
    return Started(child, channel, readers)


def conditions() -> object:
    """Return what a new interpreter would be started with, and cannot be given later."""
    return spawn.get_executable(), surroundings.read_at_start(), environment.apple_blas_variables()


def _bundle_path() -> str | None:
    """Return where interpreters share their bytecode, if this platform needs `quick_imports`."""
    with log.ignoring(OSError, doing="making a folder for bytecode"):
        return os.path.join(janitor.folder(), "bytecode") if quick_imports.IS_NEEDED else None
    return None


class WarmProcess:
    """The kernel's record of a process that imports ahead of time: a template or a spare."""

    role: ClassVar[str]

    def __init__(self, device: str | None, become: Message) -> None:
        """Start the interpreter, and tell it what to `become`.

        A library may choose its GPU as it is imported, so a spare is made for one `device`.
        """
        self.device, self.conditions = device, conditions()
        self.started = start_cold()
        self.pid = self.started.child.pid
        # The modules that it was asked for, each with how often the kernel had reloaded it by then.
        self._reloads: dict[str, int] = {}
        self.is_spent = False  # It can serve no further worker.
        self.is_bare = False  # It is for managers, and imports only the libraries that it meets.
        self.patience = _PATIENCE
        self._containers = frozenset[str]()  # The tokens of those that it may hold unpacked.
        janitor.watch(self.pid)
        messaging.send(self.started.channel, become)

    def is_usable(self, under: object = None) -> bool:
        """Whether it is running, and as good as an interpreter that was started now.

        `under` is the `conditions()` to compare with. The default is the present ones.
        """
        for name, count in list(import_hook.runs_again.items()):
            if self._reloads.get(name, count) != count:
                log.logger.debug("The %s is out of date: %s has been reloaded.", self.role, name)
                return False
        if self.conditions != (under or conditions()):
            log.logger.debug("The %s is out of date: its environment has changed.", self.role)
            return False
        is_running = self.started.child.poll() is None and not machine.is_stopped(self.pid)
        return is_running and not self.is_spent

    def watch_for_reloads(self, modules: list[str]) -> None:
        """Count these modules as requested, without having the process import them ahead.

        It is then out of date once one of them is reloaded.
        """
        self._reloads = {name: import_hook.runs_again[name] for name in modules} | self._reloads

    def has(self, modules: list[str]) -> bool:
        """Whether it has been asked to import all of these."""
        return self._reloads.keys() >= set(modules)

    def request_for(self, modules: list[str]) -> Preload | None:
        """Build the request for those modules that it has not been asked for, and note them."""
        new = [name for name in modules if name not in self._reloads]
        if not new:
            return None
        log.logger.debug("The %s with pid %d is to import %s.", self.role, self.pid, new)
        self._reloads |= {name: import_hook.runs_again[name] for name in new}
        path = [folder for folder in sys.path if isinstance(folder, str)]
        patterns = [
            part for entry in warnings.filters for part in entry if type(part) is re.Pattern
        ]
        device = {} if self.device is None else {"CUDA_VISIBLE_DEVICES": self.device}
        is_template = self.role == "template"
        variables = {**os.environ, **environment.apple_blas_variables(), **device}
        return Preload(
            path,
            variables,
            new,
            is_template,
            _bundle_path(),
            patterns,
            _working_folder(),
            surroundings.differences(),
        )

    def update_containers(self, *, unpacking: bool) -> bool:
        """Have it drop the containers that are no longer wanted, and if `unpacking` add new ones.

        Returns whether it has more data to unpack, which only later forks will have.
        """
        if not (news := packed.keep_message_for(self._containers, unpacking=unpacking)):
            return False
        self._containers = news.tokens
        self.patience = _PATIENCE + sum(label.footprint for label, _ in news.new) / 1e7
        if self.is_usable():  # One that is stopped would never read it.
            with contextlib.suppress(*HUNG_UP):
                messaging.send(self.started.channel, news)
        return bool(news.new)

    def dismiss(self) -> None:
        raise NotImplementedError


def _working_folder() -> str:
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return os.sep


class Template(WarmProcess):
    """The kernel's record of the template, whose own side is `mpnb.start.template`."""

    role = "template"

    def __init__(self) -> None:
        super().__init__(None, BecomeTemplate())
        self.busy = threading.Lock()  # Held by the thread that is using its channel.

    def preload(self, modules: list[str]) -> str | None:
        """Have it import these modules and compare its imports with the kernel's, and wait.

        Returns the name of a module that left it unsafe to fork.
        """
        channel, unsafe = self.started.channel, None
        request = self.request_for(modules)
        if not (request or outlines.unoffered()):
            return None
        with self.busy:
            if request:
                messaging.send(channel, request)
            offered = outlines.offer()  # While it imports.
            if request:
                answer = messaging.receive(channel)
                assert isinstance(answer, Preloaded)
                unsafe = answer.unsafe
                self.is_spent = unsafe is not None
            if offered and not unsafe:
                messaging.send(channel, CompareImports(offered))
                compared = messaging.receive(channel)
                assert isinstance(compared, ImportsCompared)
                comparison.settle(compared.differences)
        return unsafe

    def update_containers(self, *, unpacking: bool) -> bool:
        if not self.busy.acquire(blocking=False):
            return False
        try:
            return super().update_containers(unpacking=unpacking)
        finally:
            self.busy.release()

    def request_fork(self) -> PendingFork:
        """Ask for a new process, without waiting for it. The caller holds `busy`."""
        assert sys.platform != "win32"
        from mpnb.system.posix_channel import socket_pair

        with starting:
            channel, theirs = Channel.pair()
            sentinel, their_sentinel = socket_pair()
            readers, writers = pipes(2)
            messaging.send(self.started.channel, Fork(theirs, their_sentinel, writers))
            for handle in theirs, their_sentinel, *writers:
                handle.close()
        return PendingFork(self, channel, sentinel, readers)

    def dismiss(self) -> None:
        """End the template: at once, or else when its last child has ended."""
        child = self.started.child
        self.started.channel.hang_up()
        if not any(isinstance(w.child, template.Forked) for w in list(living.values())):
            child.kill()

        def reap() -> None:
            child.wait()
            janitor.forget(child.pid)

        if child.wait(0.1) is None:
            threads.start("reaper", reap, None)
        else:
            reap()


class PendingFork(NamedTuple):
    """A process that the template has been asked for. It ends if this is dropped."""

    template: Template
    channel: Channel
    sentinel: Handle
    output: list[Handle]

    def result(self) -> Started:
        pid = template.read_pid(self.sentinel, self.template.patience)
        return Started(template.Forked(pid, self.sentinel), self.channel, self.output)
