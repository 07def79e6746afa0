"""Runs one worker after another in a spare, for as long as the process can be reset.

Imports cost seconds, so where there is no template one process serves many workers. Each worker
must find what a new process would, with one exception: libraries keep their lazy imports, and
native ones their private state and idle threads. Where that cannot be promised, a check raises
`Irreversible`, and the process ends with its worker.

    import ahead -> Checkpoint -> Begin -> the worker runs -> inspect -> reset -> verify
                                    ^                            |                  |
                                    |                            +-- Irreversible --+-> Retiring
                                    +------------------- Reset ---------------------+

All of this happens in the main thread, and the kernel's side is `in_kernel/spares.py`. The state of
a process is divided among three things that put it back, and one that only checks:

    Snapshot       mpnb's modules, `__main__`, and the standard modules that describe the process
    Libraries      every other installed package; the user's modules are removed
    ProcessState   signals, the environment, thread counts, virtual subclasses and settings
    Leftovers      threads, children, open files and memory, which cannot be put back

A library cannot be unloaded, so one that a worker imports stays, with all that its import did. Such
changes are called lasting. `_around_import` has them added to the checkpoint, and all other changes
are undone. Everything in the checkpoint is frozen (`gc.freeze`), so `gc.get_objects` lists only
what the current worker has made.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import os
import re
import sys
import threading
import typing
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from mpnb.base import journal, log
from mpnb.base.host import host
from mpnb.base.patching import Stock, patcher
from mpnb.base.start_methods import PACKAGES
from mpnb.channel import messaging
from mpnb.namespace import identity, ownership
from mpnb.serialize import blocks, paths
from mpnb.serialize.paths import FILE
from mpnb.start import dormant_handlers, reuse, template
from mpnb.start.in_spare import leftovers, managers, user_calls
from mpnb.start.in_spare.exits import ExitHandlers
from mpnb.start.in_spare.leftovers import Leftovers
from mpnb.start.in_spare.libraries import Libraries
from mpnb.start.in_spare.process import ProcessState
from mpnb.start.in_spare.snapshot import Snapshot
from mpnb.start.reuse import Irreversible
from mpnb.start.slow_starts import KEEP_WORKERS
from mpnb.state import settings, surroundings, write_guard
from mpnb.state.containers import unpacked
from mpnb.state.modules import accessors, exclusions, import_hook
from mpnb.system import HUNG_UP, Channel, Handle, answer_nudges, as_descriptor
from mpnb.workers.in_worker import bootstrap
from mpnb.workers.in_worker.bootstrap import this_worker
from mpnb.workers.messages import (
    Begin,
    CompareImports,
    Preload,
    Preloaded,
    Reset,
    Retiring,
    StartupData,
    TakeCheckpoint,
)

# These modules of mpnb's are not reset: they describe the libraries, or keep data for later
# workers.
_LASTING = {
    "mpnb.start.dormant_handlers",
    "mpnb.state.containers.unpacked",
    *(f"mpnb.state.modules.{name}" for name in ("baseline", "accessors", "policy", "library_code")),
}
# The interpreter's snapshot looks into the instances of these packages' classes.
_WITH_INSTANCES = {"logging", "threading", "concurrent", "asyncio", "warnings", *PACKAGES}


def _is_mpnbs(module: str) -> bool:
    """Whether the snapshot of mpnb covers this module."""
    return module == "__main__" or (
        exclusions.package_of(module) == "mpnb" and module not in _LASTING
    )


def _is_interpreters(module: str) -> bool:
    """Whether this is one of the standard library's modules that describe the process."""
    package = exclusions.package_of(module)
    is_stock = package in sys.stdlib_module_names
    return (is_stock or package in PACKAGES) and package in exclusions.PROCESS_PACKAGES


def _left_alone() -> list[object]:
    """List the tables that no snapshot puts back.

    They follow threads and objects that outlast a worker, or hold compiled patterns.
    """
    names = "_active", "_limbo", "_dangling", "_shutdown_locks"
    return [
        *(getattr(threading, name, None) for name in names),
        getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", None),
        *(vars(re).get(name) for name in ("_cache", "_cache2")),
        exclusions.FINALIZERS,
        *import_hook.lasting_tables(),
    ]


def _drop_variables() -> None:
    """Delete the notebook's variables, but for its code and constants.

    Their finalizers then run while their classes, and the modules and constants that those use, are
    still there.
    """
    namespace = host.main_namespace
    for name, value in list(namespace.items()):
        is_code = identity.is_definition(value) or issubclass(type(value), ModuleType)
        if not (is_code or type(value) in paths.ATOMS or name == "__builtins__"):
            del namespace[name]


def _redirect(output: list[Handle]) -> None:
    """Make these handles the standard output and error."""
    for descriptor, handle in enumerate(output, 1):
        source = as_descriptor(handle)
        os.dup2(source, descriptor)
        os.close(source)


def _make_arena(stock: Stock, arena: object, *args: object, **kwargs: object) -> None:
    """Make the memory of a `Value` or a `Barrier`, and close its descriptor when it is freed.

    Stock leaves that to the process's end.
    """
    stock(arena, *args, **kwargs)
    if hasattr(arena, "fd"):
        weakref.finalize(arena, os.close, arena.fd).atexit = False


def _receive_startup(channel: Channel) -> StartupData:
    startup = messaging.receive(channel)
    assert isinstance(startup, StartupData)
    return startup


class Checkpoint:
    """The process as its imports left it. Runs each worker, and goes back to that state."""

    def __init__(self) -> None:
        dormant_handlers.replace_all()
        self._nowhere = open(os.devnull, "r+b", 0)  # noqa: SIM115
        answer_nudges(self._nowhere.fileno())  # On Windows, its thread lasts as the process does.
        self._imported: list[str] = []  # The libraries imported during this worker, by anyone.
        # The libraries that the user's code has imported in any worker, with their files.
        self._tasks_libraries: dict[str, str] = {}
        self._libraries = Libraries(_is_interpreters)
        self._exits = ExitHandlers(self._libraries.shut_down)
        self._take_snapshots()
        self._leftovers = Leftovers(unpacked.held_bytes())

    def _take_snapshots(self) -> None:
        self._process = ProcessState()
        settings.note_template()
        with template.frozen_afterwards():
            self._interpreter = Snapshot(_is_interpreters, _WITH_INSTANCES, _left_alone())
            self._mpnb = Snapshot(_is_mpnbs, {"mpnb"}, self._interpreter.seen.values())

    def run_worker(self, channel: Channel, sentinel: int) -> Reset | Retiring:
        """Run one worker to its end, then try to reset. Returns the reply for the kernel."""
        self._prepare()
        exit_code = contextvars.copy_context().run(
            bootstrap.run_worker, channel, _receive_startup(channel), sentinel, lasts=True
        )
        try:
            if exit_code or this_worker.slot.interrupted:
                raise Irreversible("it did not end cleanly")
            self._reset(channel)
        except Irreversible as obstacle:
            return Retiring(str(obstacle), obstacle.fix, exit_code)
        except Exception as error:
            log.logger.debug("The reset failed.", exc_info=True)
            return Retiring(f"its reset failed ({error!r})", KEEP_WORKERS, exit_code)
        return Reset(list(self._tasks_libraries.values()))

    # While a worker runs.

    def _prepare(self) -> None:
        """Install the hooks and patches that watch a worker. The reset undoes them all."""
        patcher.begin_scope(lambda is_lasting: self._mpnb.mode(is_lasting=is_lasting))
        import_hook.around_stage.append(self._around_import)
        import_hook.after_baseline.append(self._libraries.note_random_states)
        import_hook.after_baseline.append(dormant_handlers.register_new)
        import_hook.on_effect.append(self._libraries.note_effect)
        user_calls.watch()
        self._leftovers.watch()
        self._exits.watch()
        self._process.watch(self._check_assignment)
        patcher.wrap("threading", "_shutdown", self._end_threads)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
        for package in PACKAGES:
            patcher.wrap(f"{package}.util", "_close_stdin", lambda _: None)
            patcher.wrap(f"{package}.heap", "Arena.__init__", _make_arena)
            managers.patch(package)

    @contextlib.contextmanager
    def _around_import(self, stage: import_hook.Stage) -> Iterator[None]:
        """Keep all that a library's import does. What the user's own module does is undone."""
        package = exclusions.package_of(stage.name)
        is_for_task = stage.is_by_user and not (stage.is_own or package in sys.stdlib_module_names)
        if write_guard.was_refused(stage.name):  # Each worker's import has its own files.
            is_for_task = True
            reuse.rule_out(f"importing {stage.name} writes your files")
        if is_for_task and self._process.has_other_environment():
            reuse.rule_out(f"a task set a variable and then imported {stage.name}")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._interpreter.mode(is_lasting=not stage.is_own))
            if stage.is_own or package == "mpnb":
                stack.enter_context(self._mpnb.mode(is_lasting=not stage.is_own))
            if not stage.is_own:
                stack.enter_context(self._leftovers.importing())
                stack.enter_context(self._process.importing())
                stack.enter_context(self._exits.importing(stage.name if is_for_task else None))
            yield
        if not stage.is_own:
            self._imported.append(stage.name)
            self._process.note_new_settings()
            if is_for_task and (file := ownership.file_of(sys.modules.get(stage.name))):
                self._tasks_libraries[stage.name] = file

    def _check_assignment(self, variable: str, code_names: set[str]) -> None:
        """Warn, and rule out reuse, if a task sets a variable for an import that is already made.

        The sign is that the task's code names a library which an earlier worker has imported.
        """
        for name in self._tasks_libraries.keys() - set(self._imported):
            if name in code_names:
                reuse.rule_out(f"a task set a variable and then imported {name}")
                journal.finding(
                    "state_not_sent",
                    f"A task sets {variable}, but its process had imported {name} for an earlier "
                    "worker, so that import does not see it.",
                    "run it again, or use %config Mpnb.reuse_workers = False",
                )

    def _end_threads(self, stock: Stock) -> None:
        """Stand in for `threading._shutdown`, which is called just before the exit handlers run."""
        self._leftovers.end_threads(self._libraries.kept_objects, stock)
        self._exits.note_due()

    # The reset.

    def _reset(self, channel: Channel) -> None:
        """Put the process back as the checkpoint has it, or raise `Irreversible`."""
        definitions, has_finalizers = self._inspect()

        # Wind up the worker, while mpnb still has its record of it.
        self._process.silence()
        self._process.restore_thread_counts()
        bootstrap.close_descriptors()
        unpacked.end_worker()
        if has_finalizers:
            _drop_variables()
            gc.collect()
        bootstrap.flush()

        # Put everything back.
        cleanups = list(reuse.cleanups)
        surroundings.keep_dll_folders(())
        patcher.end_scope()
        self._restore_snapshots(thoroughly=True)
        self._libraries.restore()
        for clean_up in cleanups:
            clean_up()
        gc.collect()
        self._process.restore()
        # Finalizers and libraries' setters may have changed them again.
        self._restore_snapshots(thoroughly=has_finalizers)
        if has_finalizers:
            self._libraries.restore()

        # Check that nothing of the worker's is left.
        self._check_survivors(definitions)
        dormant_handlers.replace_all()
        bootstrap.flush()
        channel.close()
        for descriptor in 0, 1, 2:
            os.dup2(self._nowhere.fileno(), descriptor)
        self._leftovers.check_after_reset(unpacked.held_bytes())

        # Make this worker's libraries a part of the checkpoint.
        if self._imported:
            self._imported.clear()
            self._take_snapshots()
        gc.freeze()  # What is left is the libraries', and data that is kept.

    def _inspect(self) -> tuple[list[weakref.ref[object]], bool]:
        """Raise `Irreversible` if the worker has done something that rules a reset out.

        Returns weak references to the user's functions and classes, and whether any object has a
        finalizer that could run the user's code.
        """
        made = gc.get_objects()  # By this worker, as all else is frozen.
        definitions = leftovers.users_definitions(made)
        user_calls.check_code(value for value in definitions if type(value) is FunctionType)
        if reuse.obstacles:
            raise reuse.obstacles[0]
        self._leftovers.check_before_reset(
            self._libraries.kept_objects, blocks.mapped_bytes[0], unpacked.held_bytes()
        )
        for check in reuse.checks:
            if reason := check():
                raise Irreversible(reason)
        self._libraries.check()
        kinds = {id(kind): kind for kind in map(type, made)}
        with_finalizer = {key for key, kind in kinds.items() if leftovers.has_finalizer(kind)}
        leftovers.check_finalizers([value for value in made if id(type(value)) in with_finalizer])
        has_finalizers = any(leftovers.may_run_users_code(kinds[key]) for key in with_finalizer)
        return list(map(weakref.ref, definitions)), has_finalizers

    def _restore_snapshots(self, *, thoroughly: bool) -> None:
        displaced = [
            each.restore(thoroughly=thoroughly) for each in (self._interpreter, self._mpnb)
        ]
        accessors.first_tokens.clear()
        for name in self._imported:  # Python binds a submodule only after its import has ended.
            parent, _, child = name.rpartition(".")
            if (_is_mpnbs(parent) or _is_interpreters(parent)) and name in sys.modules:
                vars(sys.modules[parent]).setdefault(child, sys.modules[name])
        del displaced  # Only now may its finalizers run.

    def _check_survivors(self, definitions: list[weakref.ref[object]]) -> None:
        """Raise if a definition of the user's, or a finalised object, survives clearing the caches.

        Native code that holds a definition may call it, or refuse another in its place.
        """

        def survivors() -> list[Any]:
            return [value for reference in definitions if (value := reference()) is not None]

        if survivors() or self._leftovers.has_open_files() or self._exits.survivor():
            accessors.forget_types(value for value in survivors() if issubclass(type(value), type))
            for clear in typing._cleanups:  # type: ignore[attr-defined]
                clear()
            gc.collect()
        ids = set(map(id, survivors()))
        if ids or self._leftovers.has_open_files():
            has_files = self._leftovers.has_open_files()
            self._libraries.clear_caches_holding(
                lambda value: id(value) in ids or (has_files and issubclass(type(value), FILE))
            )
            gc.collect()
        if left := survivors():
            raise Irreversible(f"a library still holds your {left[0].__qualname__}")
        if kind := self._exits.survivor():
            raise Irreversible(f"a library still holds a {kind} whose finalizer has run")


def serve(control: Channel, sentinel: int) -> NoReturn:
    """Answer the kernel's requests on `control` until the spare is dismissed or retires."""
    checkpoint: Checkpoint | None = None
    import_hook.compare_all_packages()
    with contextlib.suppress(*HUNG_UP):
        while True:
            match messaging.receive(control):
                case Preload() as request:
                    checkpoint = None
                    template.answer_preload(control, request)
                case CompareImports() as request_to_compare:
                    template.answer_comparison(control, request_to_compare)
                case TakeCheckpoint():
                    with log.ignoring(Exception, doing="taking a checkpoint"):
                        checkpoint = Checkpoint()
                    messaging.send(control, Preloaded(None))
                case unpacked.KeepContainers() as news:
                    news.apply()
                case Begin(handle, output, is_last):
                    _redirect(output)
                    unpacked.begin_worker(reusable=not is_last)
                    channel = Channel(handle)
                    if is_last or not checkpoint:  # Then the process ends with this worker.
                        bootstrap.run_process(channel, _receive_startup(channel), sentinel)
                    outcome = checkpoint.run_worker(channel, sentinel)
                    messaging.send(control, outcome)
                    if isinstance(outcome, Retiring):
                        bootstrap.exit_with(outcome.exit_code)
    os._exit(0)  # Dismissed.
