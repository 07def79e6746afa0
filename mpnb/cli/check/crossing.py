"""Decides whether what is given to a worker arrives there, with mpnb and without it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from mpnb.cli.check.expressions import Guard
from mpnb.cli.check.findings import LOAD_FIX, Place
from mpnb.cli.check.platforms import Platform
from mpnb.cli.check.portability import Portability
from mpnb.cli.check.values import (
    UNKNOWN,
    Arguments,
    Bound,
    CallResult,
    Class,
    Function,
    Instance,
    Scope,
    UndoLog,
    Value,
    literal,
    pickled_with,
)

WRITABLE_FILE = "a file open for writing"
# Patterns for the names of callables whose results even mpnb cannot send, with what to call those.
UNCROSSABLE = {
    r"generator": "a generator",
    r"hashlib\.(md5|sha\w+|blake2[bs]|new)|hmac\.new": "a hash object",
    r"zlib\.(de)?compressobj|(bz2\.BZ2|lzma\.LZMA)(Dec|C)ompressor": "a compressor",
    r"tempfile\.(Named)?TemporaryFile": WRITABLE_FILE,
    r"multiprocessing(\.get_context)?\.Pool|concurrent\.futures\.ProcessPoolExecutor": "a pool",
}
# Functions that open a file, with the position of their `mode` argument.
OPENERS = {"open": 1, "gzip.open": 1, "codecs.open": 1, "pathlib.Path.open": 0}
# A file that is opened with one of these pairs of mode and buffering can be sent.
APPENDS_AT_ONCE = ("a", 1), ("at", 1), ("ab", 0)
# Dispatchers and proxies that carry their function by value, or may.
BY_VALUE_DECORATORS = ("numba.", "ray.", "dask.", "joblib.", "?")


@dataclass
class Submission:
    """Work that the notebook gives to other processes, and how those are started."""

    api_name: str  # What the user called, for messages.
    place: Place
    method: str  # The start method.
    with_mpnb: bool  # Whether mpnb was loaded when the workers started.
    calls: list[tuple[Value, Arguments]] = field(default_factory=list)  # Made in the worker.
    task_parts: list[Value] = field(default_factory=list)  # A task's function and arguments.
    also_sent: list[Value] = field(default_factory=list)
    pickler: str = "pickle"  # Or "dill" or "cloudpickle", which send functions by value.
    failure: tuple[str, ...] = ()  # What the notebook would catch if it expected to fail here.


class Crossing(Portability):
    """The layer of the interpreter that follows work into a worker."""

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self.has_own_reducers = False  # If the notebook registers any, anything may be picklable.
        self.submission: Submission | None = None  # The one whose worker is being followed.
        self._set_in_worker = UndoLog()
        self._reported: set[Place] = set()  # Where the objects that have been reported were made.

    def follow_submission(self, submission: Submission) -> None:
        """Check what is sent to the workers, then follow the calls they make."""
        # The order is reversed so that a message names the task, not the initializer.
        calls = reversed(submission.calls)
        sent = [each for function, given in calls for each in (function, *given.values())]
        if submission.method != "fork":
            for value in submission.also_sent + sent:
                if submission.pickler == "pickle":
                    self._require_importable(value, submission)
                is_task_part = any(value is part for part in submission.task_parts)
                is_state = submission.with_mpnb and not is_task_part
                self._require_picklable(value, None, submission.place, is_state)
        with self._in_worker(submission):
            for function, arguments in submission.calls:
                self.call(function, arguments, submission.place)

    @contextlib.contextmanager
    def _in_worker(self, submission: Submission) -> Iterator[None]:
        """Follow a block as a worker runs it, and then undo the globals that it set."""
        before = self.submission, self._set_in_worker, self.made_by, self.guard
        self.guard = Guard.NONE if self.guard is Guard.DATA else self.guard
        with self.globals.recording() as replaced:
            self.submission, self._set_in_worker, self.made_by = submission, replaced, "worker"
            try:
                yield
            finally:
                self.submission, self._set_in_worker, self.made_by, self.guard = before
                self.globals.undo(replaced)

    def on_name_read(self, name: str, value: Value, holder: Scope, place: Place) -> None:
        """Check a variable of the kernel's that a worker which is not forked reads."""
        submission = self.submission
        if submission is None or submission.method == "fork" or holder.in_worker:
            return
        is_global = holder.names is self.globals
        is_from_kernel = self._set_in_worker.get(name, value) is value
        if submission.pickler == "dill" and is_global and is_from_kernel:
            self.needs_mpnb(submission, f"`{name}`, which is used at {place}")
        if self.guard is Guard.NONE:  # A global that cannot cross matters only if it is looked up.
            self._require_picklable(value, name, place, is_state=True)

    def needs_mpnb(self, submission: Submission, what: str) -> None:
        """Report that workers lack `what`, unless mpnb sends it or failure is expected."""
        if submission.with_mpnb or self.handler_for(*submission.failure) is not None:
            return
        message = f"the workers of {submission.api_name} will not have {what}"
        self.report(submission.place, "needs_mpnb", message, LOAD_FIX)

    def _require_importable(self, value: Value, submission: Submission) -> None:
        """Require mpnb if the value holds a notebook's function or class.

        Plain pickle sends those by name, and a worker that is not forked cannot import them.
        """
        for _, part in pickled_with(value):
            part = part.of if isinstance(part, Instance) else part
            if isinstance(part, Function):
                if any(name.startswith(BY_VALUE_DECORATORS) for name in part.decorators):
                    continue
            elif not isinstance(part, Class):
                continue
            what = "the lambda" if part.name == "lambda" else f"`{part.name}`, which is defined"
            self.needs_mpnb(submission, f"{what} at {part.place}")
            return

    def _require_picklable(
        self, value: Value, name: str | None, place: Place, is_state: bool
    ) -> None:
        """Report each part of the value that even mpnb cannot send.

        `is_state` is true for a variable that the worker reads. With mpnb, it is also true for all
        that is sent but a pool task's function and arguments.
        """
        expected = self.handler_for("TransferError", "PicklingError") is not None
        if expected or self.has_own_reducers or self.guard is Guard.MACHINE:
            return
        for path, part in pickled_with(value):
            if not isinstance(part, CallResult) or part.place in self._reported:
                continue
            if is_state and part.name == "generator":
                continue  # It crosses unless it has started, which reading cannot tell.
            if kind := _uncrossable(part):
                self._reported.add(part.place)
                name = name or self._name_of(value)
                what = f"{kind} made at {part.place}"
                subject = f"`{name}{path}`, {what}," if name else what
                message = f"{subject} cannot be sent to a worker"
                self.report(place, "cannot_cross", message, _fix(kind, part.place))

    def _name_of(self, value: Value) -> str:
        """Return the global that holds this value, or a method's object, or else ""."""
        if isinstance(value, Bound) and value.arguments.positional:
            value = value.arguments.positional[0]
        return next((name for name, each in self.globals.items() if each is value), "")


def _uncrossable(made: CallResult) -> str | None:
    """Return what to call this object if it cannot be sent, or else None.

    An object that the worker makes is never sent. Nor is one that it may make again from a
    `%%spawn_safe` cell, though a file that is open for writing is reported even then.
    """
    kind = next((kind for name, kind in UNCROSSABLE.items() if re.fullmatch(name, made.name)), None)
    if made.name in OPENERS:
        mode = literal(made.arguments.get(OPENERS[made.name], "mode"))
        kind = WRITABLE_FILE if isinstance(mode, str) and set(mode) & set("wax+") else None
        buffering = literal(made.arguments.get(OPENERS[made.name] + 1, "buffering"))
        if made.name in ("open", "pathlib.Path.open") and (mode, buffering) in APPENDS_AT_ONCE:
            kind = None
    elif made.name in ("csv.writer", "csv.DictWriter"):
        kind = WRITABLE_FILE
    elif made.name == "sqlite3.connect":
        database = literal(made.arguments.get(0, "database"))
        if database is not UNKNOWN and re.search(r"^$|:memory:|mode=memory", str(database)):
            kind = "an in-memory SQLite database"
    if made.made_by == "worker" or (made.made_by == "spawn_safe" and kind != WRITABLE_FILE):
        return None
    return kind


def _fix(kind: str, place: Place) -> str:
    if kind == WRITABLE_FILE:
        return "return the results and write them in the notebook, or open a file in each worker"
    if kind == "a generator":
        return "make it a list, or make the generator inside the worker"
    if kind == "a pool":
        return "keep the pool out of what the task uses, and submit work from the notebook alone"
    if "SQLite" in kind:
        return "keep the database in a file, which mpnb opens again in each worker"
    return (
        f"make it inside the task, or start cell {place.cell} with `%%spawn_safe --setup`, "
        "so that each worker makes its own"
    )
