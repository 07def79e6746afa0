"""Decides whether what is given to a worker arrives there, with mpnb and without it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from mpnb.cli.check.expressions import Doubt
from mpnb.cli.check.findings import LOAD_FIX, Place
from mpnb.cli.check.platforms import Platform
from mpnb.cli.check.portability import Portability
from mpnb.cli.check.values import (
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Function,
    Instance,
    Made,
    Replaced,
    Scope,
    Value,
    literal,
    pickled_with,
)

WRITABLE_FILE = "a file open for writing"
UNCROSSABLE = {
    r"generator": "a generator",
    r"hashlib\.(md5|sha\w+|blake2[bs]|new)|hmac\.new": "a hash object",
    r"zlib\.(de)?compressobj|(bz2\.BZ2|lzma\.LZMA)(Dec|C)ompressor": "a compressor",
    r"tempfile\.(Named)?TemporaryFile": WRITABLE_FILE,
    r"multiprocessing(\.get_context)?\.Pool|concurrent\.futures\.ProcessPoolExecutor": "a pool",
}
OPENERS = {"open": 1, "gzip.open": 1, "codecs.open": 1, "pathlib.Path.open": 0}  # Where mode is.
APPENDS_AT_ONCE = ("a", 1), ("at", 1), ("ab", 0)  # A mode, and its buffering.
# Dispatchers and proxies that carry their function by value, or may.
SHIPPING_DECORATORS = ("numba.", "ray.", "dask.", "joblib.", "?")


@dataclass
class Handover:
    """Work that the notebook gives to other processes."""

    through: str  # What the user called, for messages.
    place: Place
    method: str
    with_mpnb: bool
    calls: list[tuple[Value, Arguments]] = field(default_factory=list)  # Made in the worker.
    task_parts: list[Value] = field(default_factory=list)  # A task's function and arguments.
    also_sent: list[Value] = field(default_factory=list)
    pickler: str = "pickle"  # Or "dill" or "cloudpickle", which send functions by value.
    failure: tuple[str, ...] = ()  # What the notebook would catch if it expected to fail here.


class Crossing(Portability):
    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self.has_own_reducers = False
        self.handover: Handover | None = None  # The one whose worker is being followed.
        self._set_in_worker = Replaced()
        self._told: set[object] = set()

    def hand_over(self, handover: Handover) -> None:
        calls = reversed(handover.calls)  # So that a message names the task, not the initializer.
        sent = [each for function, given in calls for each in (function, *given.values())]
        if handover.method != "fork":
            for value in handover.also_sent + sent:
                if handover.pickler == "pickle":
                    self._require_importable(value, handover)
                is_state = handover.with_mpnb and not any(value is p for p in handover.task_parts)
                self._require_picklable(value, None, handover.place, is_state)
        with self._in_worker(handover):
            for function, arguments in handover.calls:
                self.call(function, arguments, handover.place)

    @contextlib.contextmanager
    def _in_worker(self, handover: Handover) -> Iterator[None]:
        before = self.handover, self._set_in_worker, self.made_by, self.doubt
        self.doubt = Doubt.NONE if self.doubt is Doubt.DATA else self.doubt
        with self.globals.recording() as replaced:
            self.handover, self._set_in_worker, self.made_by = handover, replaced, "worker"
            try:
                yield
            finally:
                self.handover, self._set_in_worker, self.made_by, self.doubt = before
                self.globals.undo(replaced)

    def name_read(self, name: str, value: Value, holder: Scope, place: Place) -> None:
        handover = self.handover
        if handover is None or handover.method == "fork" or holder.in_worker:
            return
        is_global = holder.names is self.globals
        if (
            handover.pickler == "dill"
            and is_global
            and self._set_in_worker.get(name, value) is value
        ):
            self.needs_mpnb(handover, f"`{name}`, which is used at {place}")
        if self.doubt is Doubt.NONE:  # A global that cannot cross matters only if it is looked up.
            self._require_picklable(value, name, place, is_state=True)

    def needs_mpnb(self, handover: Handover, what: str) -> None:
        if handover.with_mpnb or self.handler_for(*handover.failure) is not None:
            return
        message = f"the workers of {handover.through} will not have {what}"
        self.report(handover.place, "needs_mpnb", message, LOAD_FIX)

    def _require_importable(self, value: Value, handover: Handover) -> None:
        for _, part in pickled_with(value):
            part = part.of if isinstance(part, Instance) else part
            if isinstance(part, Function):
                if any(name.startswith(SHIPPING_DECORATORS) for name in part.decorators):
                    continue
            elif not isinstance(part, Class):
                continue
            what = "the lambda" if part.name == "lambda" else f"`{part.name}`, which is defined"
            self.needs_mpnb(handover, f"{what} at {part.place}")
            return

    def _require_picklable(
        self, value: Value, name: str | None, place: Place, is_state: bool
    ) -> None:
        expected = self.handler_for("TransferError", "PicklingError") is not None
        if expected or self.has_own_reducers or self.doubt is Doubt.MACHINE:
            return
        for path, part in pickled_with(value):
            if not isinstance(part, Made) or part.place in self._told:
                continue
            if is_state and part.name == "generator":
                continue  # It crosses unless it has started, which reading cannot tell.
            if kind := _uncrossable(part):
                self._told.add(part.place)
                what, name = f"{kind} made at {part.place}", name or self._name_of(value)
                message = (
                    f"{f'`{name}{path}`, {what},' if name else what} cannot be sent to a worker"
                )
                self.report(place, "cannot_cross", message, _fix(kind, part.place))

    def _name_of(self, value: Value) -> str:
        if isinstance(value, Bound) and value.arguments.positional:
            value = value.arguments.positional[0]
        return next((name for name, each in self.globals.items() if each is value), "")


def _uncrossable(made: Made) -> str | None:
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
