"""What the kernel, the template and a worker say to each other, outside of tasks.

Requests that concern a lower layer are beside the code that sends them: each is a `Request`.
"""

from __future__ import annotations

import re
from typing import Any

from mpnb.base.host import FrontEnd
from mpnb.base.messages import Message, Request
from mpnb.base.options import Options
from mpnb.namespace.scripts import Heading
from mpnb.state.modules import outlines
from mpnb.state.receiver import Contents, Manifest
from mpnb.state.surroundings import Difference
from mpnb.system import Handle
from mpnb.workers.environment import WorkerEnvironment

# To a new interpreter.


class Preload(Message):
    """Import these ahead of time. A template or a spare replies with `Preloaded`."""

    path: list[str]
    variables: dict[str, str]
    modules: list[str]
    must_stay_forkable: bool
    bundle: str | None
    patterns: list[re.Pattern[str]]  # To unpickle them compiles them, for the workers to come.
    folder: str  # A library may read its settings from the working folder.
    surroundings: dict[str, Difference]


class CompareImports(Message):
    """With the kernel's outlines of them. A template or a spare replies with `ImportsCompared`."""

    outlines: bytes


class BecomeTemplate(Message):
    """From now on, it imports, compares and forks when it is asked to."""


class BecomeSpare(Message):
    """From now on, it imports, compares and is a worker when it is asked to."""


class TakeCheckpoint(Message):
    """Of the state to which it is reset after each worker. It replies with `Preloaded`."""


class Begin(Message):
    """The ends for a spare's next worker. Unless that is its last, it replies at the end."""

    channel: Handle
    output: list[Handle]
    is_last: bool


class Fork(Message):
    """The child's own ends. The template writes its pid to the sentinel, then its exit code."""

    channel: Handle
    sentinel: Handle
    output: list[Handle]


class StartupData(Message):
    """It makes a worker of the process that gets it."""

    package: str
    kind: str
    parent: int
    preparation: dict[str, Any]
    options: Options
    environment: WorkerEnvironment
    slot: Handle
    dump_path: str
    work: Handle | None
    trackers: dict[str, Handle]
    manifest: Manifest
    contents: Contents
    process: int | None  # The pickle that holds the `Process`, unless the worker was forked.
    script: Heading | None  # The heading of the one that `%run` is running.
    dills_main: Heading | tuple[()] | None
    front_end: FrontEnd


# To the parent.


class Preloaded(Message):
    """It has."""

    unsafe: str | None  # The first module that made a fork unsafe.


class ImportsCompared(Message):
    """The reply to `CompareImports`."""

    differences: dict[str, list[outlines.Difference]]


class Reset(Message):
    """A spare's worker has ended, and it is ready for another."""

    tasks_libraries: list[str]  # The files of the libraries that only workers' own code imported.


class Retiring(Message):
    """A spare's worker has ended, and so will the process."""

    reason: str
    fix: str
    exit_code: int


class Imported(Message):
    """A worker has had to import an installed module for itself."""

    name: str
    is_lazy: bool  # Whether a library asked for it, and not the user's code.


class Ready(Message):
    """It has unpacked all that it was given."""


class StartFailed(Request[None]):
    """It could not."""

    error: BaseException
    traceback: str


class TargetRaised(Message):
    """A `Process` ended with an exception."""

    traceback: str
