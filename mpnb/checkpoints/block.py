"""`mpnb.checkpoint`: opens the file, decides what a change means, and tells the user."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Literal

from mpnb.base import journal
from mpnb.base.errors import message
from mpnb.base.host import host
from mpnb.base.patching import patcher
from mpnb.checkpoints import active
from mpnb.checkpoints.dependencies import Initializer
from mpnb.checkpoints.file import CheckpointFile
from mpnb.checkpoints.resuming import Outdated, ResumedJob
from mpnb.checkpoints.saved import SavedItems

OnChange = Literal["error", "keep", "restart"]
_MOST_NAMED = 8


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more


class OpenCheckpoint:
    """One run of a `checkpoint` block. Its jobs keep it, and go on saving after the block ends."""

    def __init__(self, path: str, on_change: OnChange) -> None:
        self._on_change, self._origin, self._name = on_change, host.origin, os.path.basename(path)
        self.lock = threading.RLock()  # Held while a job's items are looked up.
        self.restored = 0
        # If the file cannot be written, each fails its pool's jobs and says if there were any.
        self.on_failure: dict[object, Callable[[Exception], bool]] = {}
        self.keep_last_results: Callable[[Exception], object] = lambda error: None
        self._has_failed_a_job = self._has_ended = False
        self._jobs: weakref.WeakKeyDictionary[object, ResumedJob] = weakref.WeakKeyDictionary()
        self._digests: dict[str, dict[str, str]] = {}  # By function: those met in this block.
        self._ids: dict[str, int] = {}
        self._items: dict[tuple[int, str], SavedItems] = {}
        self._said: set[object] = set()
        self.file = CheckpointFile(path, self._fail, self._tell_of_restart)

    def job(self, key: object, initializer: Initializer, outdated: Outdated) -> ResumedJob:
        """Return the record of the job that `key` stands for. Raises if the file has failed."""
        if self.file.error:
            self._has_failed_a_job = True
            self.keep_last_results(self.file.error)
            raise self.file.error
        if key not in self._jobs:
            self._jobs[key] = ResumedJob(self, initializer, outdated)
        return self._jobs[key]

    def items_of(self, name: str, function: int, bound: str) -> SavedItems:
        if (function, bound) not in self._items:
            self._items[function, bound] = SavedItems(self, name, function, bound)
        return self._items[function, bound]

    def record(self, function: str, digests: dict[str, str], expected: set[str]) -> int:
        """Compare some of a function's dependencies with the file's, and return its id there."""
        met = self._digests.setdefault(function, {})
        if changed := [name for name in digests if met.get(name) not in (None, digests[name])]:
            raise RuntimeError(
                message(
                    f"{function} has changed inside this checkpoint's block, "
                    "so its results could not be told apart.",
                    changed=_listed(changed),
                    to_fix_it="pass what varies as an argument, or use a file for each variant",
                )
            )
        if function not in self._ids or not digests.keys() <= met.keys():
            self._ids[function] = self.file.record(
                function,
                met | digests,
                expected - met.keys(),
                lambda changed: self._should_keep(function, changed),
            )
            met |= digests
        return self._ids[function]

    def _should_keep(self, function: str, changed: list[str]) -> bool:
        names = _listed(changed)
        if self._on_change == "error":
            raise RuntimeError(
                message(
                    f"The results of {function} in {self.file.path} may be out of date.",
                    changed=names,
                    to_fix_it='go on with them: on_change="keep", or %%checkpoint FILE --keep\n'
                    'or drop them: on_change="restart", or %%checkpoint FILE --restart',
                )
            )
        verb = "kept" if self._on_change == "keep" else "dropped"
        self.say(f"the saved results of {function} are {verb}. What has changed: {names}.")
        return self._on_change == "keep"

    def say(self, text: str, about: object = None) -> None:
        """Tell the user something, once for each thing that it is `about`."""
        if (about or text) not in self._said:
            self._said.add(about or text)
            journal.say(f"{self._name}: {text}", self._origin)

    def _tell_of_restart(self) -> None:
        self.say("another run has changed the code and started again, so this one is not saved.")

    def _fail(self, error: Exception) -> None:
        failed = [fail_jobs(error) for fail_jobs in list(self.on_failure.values())]
        self._has_failed_a_job |= any(failed)
        if self._has_ended:
            self.say(f"the latest results could not be saved: {error}")

    def end(self, raised: BaseException | None) -> None:
        """Commit what has finished. Raises if that fails, unless the block is failing already."""
        try:
            self.file.flush()
        finally:
            self.file.close()
        self._has_ended = True
        keep_results, self.keep_last_results = self.keep_last_results, lambda error: None
        had_jobs = bool(self._ids)
        self._jobs.clear()
        if self.restored:
            self.say(f"restored {self.restored:,} item{'s' * (self.restored != 1)}.")
        if error := self.file.error:
            if raised is None:
                if not self._has_failed_a_job:
                    keep_results(error)
                raise error
            if raised is not error:
                self.say(f"the latest results could not be saved: {error}")
        elif not had_jobs and raised is None:
            self.say(
                "nothing was saved, as the block gave no work to a process pool, an executor or "
                "joblib's workers. joblib and scikit-learn need n_jobs other than 1."
            )


class checkpoint:
    """A `with` block whose jobs save each result to `path`, and skip the items that are saved.

    It covers process pools, executors and joblib. If the code, the globals or the user's modules
    that a function reaches have changed since its results were saved, `on_change` decides: "error"
    raises before any work, "keep" goes on with those results, and "restart" drops them.

    Reading a checkpoint unpickles it, so use only files that you trust.
    """

    def __init__(self, path: str | os.PathLike[str], on_change: OnChange = "error") -> None:
        if on_change not in ("error", "keep", "restart"):
            raise ValueError(f'on_change must be "error", "keep" or "restart", not {on_change!r}')
        self._path = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
        self._on_change = on_change
        self._open: list[tuple[OpenCheckpoint, int]] = []

    def __enter__(self) -> None:
        if not patcher.names():
            raise RuntimeError("mpnb.checkpoint needs %load_ext mpnb, or mpnb.enable(), before it.")
        self._open.append((OpenCheckpoint(self._path, self._on_change), threading.get_ident()))
        active.blocks.append(self._open[-1])

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        entry = self._open.pop()
        if entry in active.blocks:  # A forked child has forgotten it.
            active.blocks.remove(entry)
            entry[0].end(error)

    def __repr__(self) -> str:
        return f"mpnb.checkpoint({self._path!r}), which takes effect in a `with` statement"
