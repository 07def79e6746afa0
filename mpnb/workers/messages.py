"""The messages between the kernel, the template, spares and workers, outside of tasks.

Requests that concern a lower layer are beside the code that sends them: each is a `Request`.
"""

from __future__ import annotations

import re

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
    """Asks a template or a spare to import modules ahead of time. The reply is `Preloaded`."""

    path: list[str]
    variables: dict[str, str]
    modules: list[str]
    must_stay_forkable: bool
    bundle: str | None
    patterns: list[re.Pattern[str]]  # To unpickle them compiles them, for the workers to come.
    folder: str  # A library may read its settings from the working folder.
    surroundings: dict[str, Difference]


class CompareImports(Message):
    """Asks a template or a spare to compare its modules with the kernel's outlines of them.

    The reply is `ImportsCompared`.
    """

    outlines: bytes


class BecomeTemplate(Message):
    """Makes a new interpreter the template, which imports, compares and forks on request."""


class BecomeSpare(Message):
    """Makes a new interpreter a spare, which imports, compares and runs workers on request."""


class TakeCheckpoint(Message):
    """Asks a spare to record the state to which it is reset after each worker.

    The reply is `Preloaded`.
    """


class Begin(Message):
    """Gives a spare the channel and the output pipes for its next worker.

    Unless that worker is its last, the spare replies when the worker has ended.
    """

    channel: Handle
    output: list[Handle]
    is_last: bool


class Fork(Message):
    """Asks the template to fork a worker, which is given these handles.

    The template writes the child's pid to the sentinel, and later its exit code.
    """

    channel: Handle
    sentinel: Handle
    output: list[Handle]


class StartupData(Message):
    """Makes a worker of the process that receives it."""

    package: str
    kind: str
    parent: int
    preparation: dict[str, object]
    options: Options
    environment: WorkerEnvironment
    slot: Handle
    dump_path: str
    work: Handle | None
    trackers: dict[str, Handle]
    manifest: Manifest
    contents: Contents
    process: int | None  # The pickle that holds the `Process`, unless the worker was forked.
    script: Heading | None  # The heading of the script that `%run` is running.
    dills_main: Heading | tuple[()] | None
    front_end: FrontEnd
    cluster_folder: str | None = None  # See `host.cluster_folder`.


# To the parent.


class Preloaded(Message):
    """The reply to `Preload` or `TakeCheckpoint`: the work has been done."""

    unsafe: str | None  # The first module that made a fork unsafe.


class ImportsCompared(Message):
    """The reply to `CompareImports`."""

    differences: dict[str, list[outlines.Difference]]


class Reset(Message):
    """Says that a spare's worker has ended, and that the spare is ready for another."""

    tasks_libraries: list[str]  # The files of the libraries that only workers' own code imported.


class Retiring(Message):
    """Says that a spare's worker has ended, and why the process cannot be used again."""

    reason: str
    fix: str
    exit_code: int


class Imported(Message):
    """Says that a worker has had to import an installed module for itself."""

    name: str
    is_lazy: bool  # Whether a library asked for it, and not the user's code.


class Ready(Message):
    """Says that a worker has unpickled all that it was given."""


class StartFailed(Request[None]):
    """Says that a worker could not unpickle what it was given."""

    error: BaseException
    traceback: str


class TargetRaised(Message):
    """Says that a `Process` ended with an exception."""

    traceback: str
