"""New interpreters: one that is to be a worker at once, a spare, or a template."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import threading
import time
import warnings
from multiprocessing import spawn
from typing import Any, NamedTuple

from mpnb.base import log, threads
from mpnb.system import Channel, Child, Handle, machine, output_pipe, quick_imports, start_python
from mpnb.system.janitor import janitor, python_command
from mpnb.workers import environment, messaging, template
from mpnb.workers.messages import BecomeTemplate, Fork, Preload, Preloaded
from mpnb.workers.worker import living

_PATIENCE = 5.0  # For a template that has stopped answering.
# What the interpreter or a native library reads once, as it loads.
_READ_AT_START = re.compile(
    r"PYTHON|LD_|DYLD_|LANG|LC_|MALLOC_|.*_(NUM_THREADS|VISIBLE_DEVICES|ALLOC_CONF)$"
)

starting = threading.RLock()  # A fork must not copy the handles of a start that is half done.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=starting._at_fork_reinit)  # type: ignore[attr-defined]


class Started(NamedTuple):
    """A process that is waiting for its `StartupData`."""

    child: Child
    channel: Channel
    output: list[Handle]


def pipes(count: int) -> tuple[list[Handle], list[Handle]]:
    pairs = [output_pipe() for _ in range(count)]
    return [reader for reader, _ in pairs], [writer for _, writer in pairs]


def start_cold(*, own_output: bool = True) -> Started:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command = python_command("mpnb.entry", os.fsdecode(spawn.get_executable()), *flags)
    with starting:
        channel, theirs = Channel.pair()
        readers, writers = pipes(2 if own_output else 0)
        try:
            child = start_python(command, environment.interpreter_environment(), theirs, writers)
        finally:
            for handle in theirs, *writers:
                handle.close()
    channel.peer = child.pid
    return Started(child, channel, readers)


def _conditions() -> tuple[object, ...]:
    variables = {name: os.getenv(name) for name in filter(_READ_AT_START.match, os.environ)}
    return spawn.get_executable(), variables


def _bundle() -> str | None:
    with log.ignoring(OSError, doing="making a folder for bytecode"):
        return os.path.join(janitor.folder(), "bytecode") if quick_imports.IS_NEEDED else None
    return None


class WarmProcess:
    """A template or a spare."""

    def __init__(self, role: str, device: str | None) -> None:
        """A library may choose its GPU as it is imported, so a spare is made for one `device`."""
        self.role, self.device, self.conditions = role, device, _conditions()
        self.started = start_cold()
        self.specs: dict[str, Any] = {}
        self.busy = threading.Lock()
        self.is_spent = False
        janitor.watch(self.started.child.pid)
        if role == "template":
            messaging.send(self.started.channel, BecomeTemplate())

    def is_usable(self) -> bool:
        current = all(
            getattr(sys.modules.get(name), "__spec__", None) is spec
            for name, spec in list(self.specs.items())
            if spec
        )
        child = self.started.child
        is_running = child.poll() is None and not machine.is_stopped(child.pid)
        return current and is_running and self.conditions == _conditions()

    def has(self, modules: list[str]) -> bool:
        return self.specs.keys() >= set(modules)

    def preload(self, modules: list[str]) -> str | None:
        """Returns the name of a module that left it unsafe to fork."""
        new = [name for name in modules if name not in self.specs]
        if not new:
            return None
        self.specs |= {name: getattr(sys.modules.get(name), "__spec__", None) for name in new}
        path = [folder for folder in sys.path if isinstance(folder, str)]
        patterns = [
            part for entry in warnings.filters for part in entry if type(part) is re.Pattern
        ]
        is_template = self.role == "template"
        device = {} if self.device is None else {"CUDA_VISIBLE_DEVICES": self.device}
        request = Preload(path, {**os.environ, **device}, new, is_template, _bundle(), patterns)
        channel, answer = self.started.channel, None
        with self.busy:
            if not self.is_spent:
                messaging.send(channel, request)
            if self.role == "template":
                answer = self._preloaded()
                self.is_spent = answer.unsafe is not None
        # A spare can be taken while it imports, as that still beats starting from nothing.
        while answer is None and not self.is_spent:
            with self.busy:
                if not self.is_spent and channel.is_readable(0):
                    answer = self._preloaded()
            time.sleep(0.02)
        return answer.unsafe if answer else None

    def _preloaded(self) -> Preloaded:
        answer = messaging.receive(self.started.channel)
        assert isinstance(answer, Preloaded)
        return answer

    def request_fork(self) -> Forking:
        assert sys.platform != "win32"
        from mpnb.system.posix_channel import socket_pair

        with starting:
            (channel, theirs), (sentinel, their_sentinel) = Channel.pair(), socket_pair()
            readers, writers = pipes(2)
            messaging.send(self.started.channel, Fork(theirs, their_sentinel, writers))
            for handle in theirs, their_sentinel, *writers:
                handle.close()
        return Forking(self, channel, sentinel, readers)

    def dismiss(self) -> None:
        """A template stays until its last child has ended."""
        child = self.started.child
        self.started.channel.hang_up()
        if self.role == "spare" or not any(
            isinstance(w.child, template.Forked) for w in list(living.values())
        ):
            child.kill()

        def reap() -> None:
            child.wait()
            janitor.forget(child.pid)

        if child.wait(0.1) is None:
            threads.start("reaper", reap, None)
        else:
            reap()


class Forking(NamedTuple):
    """A process that the template has been asked for. It ends if this is dropped."""

    template: WarmProcess
    channel: Channel
    sentinel: Handle
    output: list[Handle]

    def result(self) -> Started:
        pid = template.read_pid(self.sentinel, _PATIENCE)
        return Started(template.Forked(pid, self.sentinel), self.channel, self.output)
