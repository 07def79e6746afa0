"""The kernel's link to the agent on one of a cluster's machines.

One thread asks the agent for reports, and hands each to the worker that it is about. Another sends
the commands that have been posted, in order. Other threads `call` the agent when they need an
answer. No call has a time limit, as large data may take long: instead each gives up once the
machine is lost, which `check_pulse` decides by calls that carry nothing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from distributed import Actor, Client

from mpnb.base import log, threads
from mpnb.clusters.in_dask.agent import Agent
from mpnb.clusters.protocol import Command, Description, Report

_SLICE = 0.25  # Seconds. A wait looks this often at whether the machine has been lost.
_CLOSING_PATIENCE = 10.0  # Seconds. An agent that takes longer finishes by itself.
_QUIET_CHECKS = 20  # After this many with no word from the agent, it is asked for one.


class MachineLost(BrokenPipeError):
    """A machine has left the cluster, or no longer answers."""


class Listener(Protocol):
    """What a machine uses of its `RemoteProcess`es."""

    def hear(self, report: Report) -> None: ...

    def lose(self) -> None: ...


class Machine:
    """One of Dask's workers. The attributes with no value here are set once it `is_ready`."""

    description: Description
    versions: dict[str, str]
    round_trip: float  # In seconds.
    clock_ahead: float  # By how many seconds its time of day is later than the kernel's.

    def __init__(self, client: Client, address: str, thread_count: int) -> None:
        self.client, self.address, self.thread_count = client, address, thread_count
        self.token = os.urandom(8).hex()
        self.actor_key = f"mpnb-agent-{self.token}"
        self.is_ready = self.is_lost = False
        self.processes: dict[int, Listener] = {}  # By their numbers.
        self.numbers = itertools.count(1)
        self._commands = queue.SimpleQueue[Command | None]()
        self._future: Any = None  # While the client holds this, Dask keeps the actor.
        self._actor: Any = None
        self._present: set[str] = set()  # The packages that it is known to have.
        self._pulse: Any = None
        self._checks_unanswered = 0
        self._lock = threading.Lock()

    @property
    def host(self) -> str:
        return self.description.host

    @property
    def title(self) -> str:
        return f"The machine {self.host} ({self.address})"

    def connect(self) -> None:
        """Have Dask make the agent, as soon as the machine has a thread free, and greet it."""
        place = {"workers": [self.address], "allow_other_workers": False}
        future = self._future = self.client.submit(
            Agent, self.token, actor=True, key=self.actor_key, **place
        )
        while not (future.done() or self.is_lost):
            time.sleep(0.005)
        if future.status == "error":
            raise future.exception()
        if self.is_lost or future.status != "finished":
            raise MachineLost
        with self.client.as_current():  # An actor's handle binds itself to the current client.
            self._actor = Actor(Agent, self.address, self.actor_key)
        self.description, self.versions = self.call("describe"), self.call("versions")
        asked = time.time()
        theirs = self.call("clock")
        self.round_trip = time.time() - asked
        self.clock_ahead = theirs - (asked + self.round_trip / 2)
        threads.start("cluster commands", self._send_commands, lambda _: self.lose())

    def _begin_call(self, method: str, *arguments: object) -> Any:
        actor = self._actor
        if self.is_lost or actor is None:
            raise MachineLost
        try:
            return getattr(actor, method)(*arguments)
        except (RuntimeError, ValueError):  # Dask has heard of the loss first.
            self.lose()
            raise MachineLost from None

    def call(self, method: str, *arguments: object, needs: Machine | None = None) -> Any:
        """Call one of the agent's methods, and return its result or raise its error.

        `needs` is another machine, without which the call would never end.
        """
        future = self._begin_call(method, *arguments)
        while True:
            was_done = future.done()
            try:
                return future.result(None if was_done else _SLICE)
            except TimeoutError:
                if was_done:  # The method itself raised this.
                    raise
                if self.is_lost or (needs and needs.is_lost):
                    raise MachineLost from None
            except OSError as error:
                if error.errno is not None or needs:  # It need not be this connection's.
                    raise
                self.lose()
                raise MachineLost from None

    def missing(self, packages: Iterable[str]) -> set[str]:
        """Return those of these packages that the machine lacks."""
        lacking: set[str] = set()
        if unknown := set(packages) - self._present:
            with contextlib.suppress(MachineLost):
                lacking = self.call("missing", sorted(unknown))
                self._present |= unknown - lacking
        return lacking

    def post(self, command: Command) -> None:
        """Queue a command for the agent. This is safe in a finalizer."""
        if not self.is_lost:
            self._commands.put(command)

    def _send_commands(self) -> None:
        with contextlib.suppress(MachineLost):
            while not self.is_lost:
                commands = [self._commands.get()]
                commands += [self._commands.get() for _ in range(self._commands.qsize())]
                self.call("obey", pickle.dumps(list(filter(None, commands))))
                del commands

    def listen(self) -> None:
        """Hand on the agent's reports, until the machine is lost or released."""
        with contextlib.suppress(MachineLost):
            while True:
                reports: list[Report] = pickle.loads(self.call("poll"))
                self._checks_unanswered = 0
                with self._lock:  # Once a process has been told of its loss, it hears no more.
                    for report in reports:
                        if process := self.processes.get(report.worker):
                            process.hear(report)
                del reports

    def add(self, number: int, process: Listener) -> None:
        with self._lock:
            if self.is_lost:
                raise MachineLost
            self.processes[number] = process

    def check_pulse(self, most_unanswered: float) -> None:
        """Give the machine up if it has been silent for that many of these checks.

        They are counted and not timed, so that a kernel which was held up blames no one for it.
        """
        if self._pulse and self._pulse.done():
            self._pulse, self._checks_unanswered = None, 0
        self._checks_unanswered += self._actor is not None
        if self._checks_unanswered > most_unanswered:
            self.lose()
        elif self._checks_unanswered > min(_QUIET_CHECKS, most_unanswered / 2) and not self._pulse:
            with contextlib.suppress(MachineLost):
                self._pulse = self._begin_call("clock")

    def lose(self) -> None:
        """Use the machine no more. If its agent is still there, Dask drops it."""
        with self._lock:
            self.is_lost, self.is_ready = True, False
            processes, self.processes = self.processes, {}
        for process in processes.values():
            process.lose()
        self._commands.put(None)
        future, self._future, self._actor = self._future, None, None
        if future and self.client.status == "running":
            # To release it would not do: the actor's handle has one too, and is part of a cycle.
            with log.ignoring(Exception, doing=f"dropping the agent at {self.address}"):
                future.cancel()

    def begin_closing(self) -> Callable[[], object]:
        """Ask the agent to clear up. Returns a function that waits a while for it to finish."""
        deadline = time.monotonic() + _CLOSING_PATIENCE

        def wait(future: Any) -> None:
            while not (future.done() or self.is_lost or time.monotonic() > deadline):
                time.sleep(0.002)

        with contextlib.suppress(MachineLost):
            closing = self._begin_call("close")
            self._actor = None  # A later call could find the agent gone, and Dask would log that.
            return functools.partial(wait, closing)
        return lambda: None
