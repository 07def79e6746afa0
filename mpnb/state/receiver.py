"""In a worker: binds the notebook's globals, and asks the parent for those that it lacks.

This is the other end of `sender.py`. The *parent* is the process that started this one: the kernel,
or another worker. The messages between the two are defined here.

A *delivery* brings this process up to one snapshot of the parent's globals. It begins with a
`Manifest`, which says what to hold but has no data, so that nothing is sent twice:

    parent                              worker
    Manifest, and small pickles  ---->  `_expect`: which names are new or rebound? Those are *due*
                                 <----  FetchPickles, for those that it has not got
    their bytes                  ---->  run the new steps, then unpickle and bind each due name

Bytecode does not show every global that code reads, so a worker can also ask later, with
`FetchGlobals`, whose reply is another manifest. Three things lead there: an attribute that
`__main__` lacks (`Main`), a name that a function's globals lack (`_AskingBuiltins`), and a
reference to a class or a function that is not here yet (`resolve`). If a `NameError` escapes all
the same, `explain_missing` says why the name was not there.

Deliveries come on the thread that starts the worker or runs its tasks, but any of the user's
threads may ask for a name. Unpickling runs the user's code, which may ask in its turn, so `lock` is
re-entrant and `unpacking` nests. What must always hold:

- A name is bound again only if the parent has a new serial number or pickle for it, so what a task
  changes in place lasts until then.
- A name that the initializer set, or that the worker has but was never given, is not overwritten.
- A pickle is loaded after those that it refers to, and stays in `loaded` while a later one may
  refer to it. That is how two globals come to share an object.
- A global that cannot be sent or unpickled is *withheld*. It fails only the code that uses it.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from mpnb.base import log
from mpnb.base.errors import TransferError, message, one_line
from mpnb.base.host import host
from mpnb.base.messages import Request
from mpnb.namespace import identity, scripts, serials
from mpnb.namespace.scripts import variables
from mpnb.serialize import definitions
from mpnb.serialize.os_handles import with_handles
from mpnb.serialize.stock import Unpickler
from mpnb.state import hashes
from mpnb.state.containers import unpacked
from mpnb.system import Handle


class Pickle(NamedTuple):
    """The bytes of one pickled global, and the handles that travel beside them."""

    data: bytes
    handles: list[Handle]

    @property
    def is_small(self) -> bool:
        return not self.handles and len(self.data) < 1 << 16


Contents = dict[int, Pickle]  # By key.


class Bound(NamedTuple):
    """A name that has a pickle."""

    serial: int
    key: int  # Of its pickle.


class Withheld(NamedTuple):
    """A name that the notebook has, but that was not sent: it is too large, or cannot cross."""

    serial: int
    reason: str | None  # If it cannot cross at all.


class Label(NamedTuple):
    """What a worker must know of a pickle before it has the bytes."""

    needs: tuple[int, ...]  # The keys of the pickles that it refers to.
    tokens: tuple[str, ...]  # Of the classes and functions that it defines.
    names: tuple[str, ...]  # The globals that its code reads.


class Manifest(NamedTuple):
    """Everything that a worker should hold, with keys in place of the pickles."""

    steps: list[int]
    bindings: dict[str, Bound]
    labels: dict[int, Label]
    withheld: dict[str, Withheld]
    asks: bool  # Whether code may read a name that was not sent, and so needs `_AskingBuiltins`.
    containers: frozenset[str]  # The tokens of those that are worth keeping for a later worker.
    hashes: bool  # Whether the notebook's code calls `hash`.
    modules: Any = None  # A `Catalogue`.


class FetchGlobals(Request[Manifest]):
    """Asks for names and definitions that a worker has found that it lacks."""

    names: list[str]
    tokens: list[str]
    rebinding: bool  # Whether names that the worker already holds may be replaced.


class FetchPickles(Request[Contents]):
    """Asks for the bytes of pickles that a manifest names."""

    keys: list[int]


class _Unpickler(Unpickler):
    """Resolves the references that `GlobalPickler.persistent_id` writes."""

    def persistent_load(self, reference: Any) -> object:
        if type(reference) is bytes:
            return sys.intern(reference.decode(errors="surrogatepass"))
        if len(reference) == 1:  # A stand-in, which has already turned into the real thing.
            return reference[0]
        key, index, *inner = reference
        root, objects = receiver.loaded[key]
        if inner:  # Its place in a long container.
            return objects[index][inner[0]]
        return root if index is None else objects[index]


class _AskingLocals(dict[str, Any]):
    """The locals of a frame, in which any of the notebook's globals can be looked up."""

    def __missing__(self, name: str) -> object:
        return global_value(name)


def _was_caused_by_a_name(error: BaseException) -> bool:
    cause = error.__cause__ or error.__context__
    return cause is not None and (type(cause) is NameError or _was_caused_by_a_name(cause))


def _unpickle(data: bytes, handles: list[Handle]) -> tuple[object, list[object]]:
    """Return the pickled value, and the list of the objects in it."""
    load = _Unpickler(io.BytesIO(data)).load
    try:
        return with_handles(handles, lambda: (load(), load()))  # type: ignore[no-any-return]
    except Exception as error:
        if not _was_caused_by_a_name(error):
            raise
    # A `__setstate__` may look a name up in its caller's frame, as a statsmodels formula does.
    frame = host.main_namespace, _AskingLocals(_load=_Unpickler(io.BytesIO(data)).load)
    return with_handles(handles, eval, "_load(), _load()", *frame)  # type: ignore[no-any-return]


def unpack_failure(what: str, error: BaseException, *, is_global: bool = False) -> TransferError:
    """Return the error that tells the user that `what` could not be unpickled, and what to do."""
    if isinstance(error, TransferError):
        return error
    fix = "send plain data in its place, or give its class a `__reduce__` that works"
    if is_global:
        fix = "make it in the worker, with a cell that starts with %%spawn_safe --setup"
    where = "worker" if host.in_worker else "notebook"
    if host.on_cluster:
        where = f"worker on {platform.node()}"
        if isinstance(error, ModuleNotFoundError):
            fix = f"install {error.name} on the cluster's machines"
    headline = f"{what} could not be unpacked in the {where}."
    return TransferError(message(headline, because=one_line(error), to_fix_it=fix))


class GlobalsReceiver:
    """What this process holds of its parent's globals. There is one, `receiver`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.held: dict[str, int] = {}  # Serial numbers, as the parent counts them.
        self.at_start: dict[str, int] = {}  # `held`, as it was after the first delivery.
        self.forked_at = 0  # By the parent's clock, which a fork inherits.
        self.protected: set[str] = set()  # What the initializer set.
        self.refused: dict[str, str] = {}  # Why a withheld name cannot be had, if it cannot.
        self.withheld: set[str] = set()
        self.loaded: dict[int, tuple[object, list[object]]] = {}  # Each pickle's value and objects.
        self.labels: dict[int, Label] = {}
        self.due: dict[str, Bound] = {}  # The names that this delivery has yet to bind.
        # The actions in the first two of these lists run once, and the others every time.
        self.after_imports: list[Callable[[], object]] = []
        self.after_delivery: list[Callable[[], object]] = []
        self.after_unpacking: list[Callable[[], object]] = []
        self.on_manifest: list[Callable[[Any], object]] = []  # Each is given its `modules`.
        self.pinned: set[int] = set()  # Pickles that are kept whether or not a manifest lists them.
        self.is_running_steps = False
        self._bound: dict[str, int] = {}  # The key of the pickle that each name came from.
        self._requested: dict[int, tuple[object, list[object]]] = {}  # Classes, kept for good.
        self._steps_run: set[int] = set()
        self._contents: Contents = {}  # The bytes that have come during this delivery.
        self._loading: set[int] = set()
        self._depth = 0  # Of nested calls of `unpacking`.
        self._absent: set[str] = set()  # Asked for since the last delivery, so not asked for again.

    @contextlib.contextmanager
    def unpacking(self) -> Iterator[None]:
        """Hold the lock for a delivery or a request, and tidy up as the outermost one ends."""
        with self.lock:
            self._depth += 1
            try:
                yield
                if self._depth == 1:
                    for action in self.after_unpacking:
                        action()
            finally:
                self._depth -= 1
                if not self._depth:
                    self._contents = {}  # Which closes our spare copies of their handles.
                    self.due.clear()  # What a failure left over: the next delivery names it again.
                    definitions.expected_names.clear()

    def receive(
        self, manifest: Manifest, contents: Contents | None = None, then: int | None = None
    ) -> object:
        """Bring the namespace up to a snapshot. Returns the object of the pickle `then`."""
        with self.unpacking():
            self._contents |= contents or {}
            self._absent.clear()
            self._expect(manifest, rebinding=True)
            steps = [key for key in manifest.steps if key not in self._steps_run]
            self._fetch_pickles([*steps, *(key for _, key in self.due.values())])
            self._run_steps(steps)
            for action in self.after_unpacking:  # A global may be something that a module holds.
                action()
            self.bind(reversed(list(self.due)))
            last = None if then is None else self.load(then)
            self._forget_unused(manifest)
            while self.after_delivery:
                self.after_delivery.pop()()
            return last

    def _run_steps(self, steps: list[int]) -> None:
        self.is_running_steps = True
        try:
            for key in steps:
                self.load(key)()
                self._steps_run.add(key)
                while self.after_imports:  # Which are always the first step.
                    self.after_imports.pop(0)()
        finally:
            self.is_running_steps = False

    def _expect(self, manifest: Manifest, *, rebinding: bool) -> None:
        """Read a manifest: note which names are due, and withhold those that were not sent."""
        self.labels |= manifest.labels
        for listener in self.on_manifest:
            listener(manifest.modules)
        unpacked.keep_only(manifest.containers)

        def is_due(name: str, serial: int, key: int | None = None) -> bool:
            is_same = key is None or self._bound.get(name, key) == key
            if name in self.protected or (self.held.get(name) == serial and is_same):
                return False
            # A name that the worker has but was never given is one that it set itself.
            return name not in variables or (rebinding and name in self.held)

        for name, (serial, key) in manifest.bindings.items():
            if name[0] == "<":
                self._bound[name] = key
            elif is_due(name, serial, key):
                self.due[name] = Bound(serial, key)
        definitions.expected_names.update(self.due)
        for name, (serial, reason) in manifest.withheld.items():
            if is_due(name, serial):
                self._withhold(name, reason)
        if manifest.asks or (manifest.hashes and not identity.forked):
            host.main_namespace["__builtins__"] = asking_builtins()

    def _withhold(self, name: str, reason: str | None) -> None:
        """Unbind a name, so that code which reads it asks the parent or is given the `reason`."""
        variables.discard(name)
        self.held.pop(name, None)
        self.withheld.add(name)
        if reason:
            self.refused[name] = reason
        prefix, name = scripts.split(name)
        if name in vars(builtins):  # The built-in must not be found in the global's place.
            asking_builtins(prefix).pop(name, None)

    def _with_needs(self, keys: Iterable[int]) -> set[int]:
        """Return these keys, and those of every pickle that they refer to, however indirectly."""
        found: set[int] = set()
        waiting = list(keys)
        while waiting:
            if (key := waiting.pop()) not in found:
                found.add(key)
                waiting += self.labels[key].needs
        return found

    def is_loading(self, key: int) -> bool:
        """Whether this pickle, or one that it needs, is being unpacked now."""
        return bool(self._loading) and not self._loading.isdisjoint(self._with_needs([key]))

    def _fetch_pickles(self, keys: Iterable[int]) -> None:
        """Get the bytes that are lacking to load these pickles, in one request."""
        had = self.loaded, self._contents, self._requested
        lacking = [key for key in self._with_needs(keys) if not any(key in each for each in had)]
        if lacking and host.ask:
            self._contents |= host.ask(FetchPickles(sorted(lacking)))

    def load(self, key: int) -> Any:
        """Return a pickle's value, unpickling it and all that it needs if that is still to do."""
        if key in self._requested:
            self.loaded[key] = self._requested[key]
        if key not in self.loaded:
            if key in self._loading:
                raise NameError("it is needed in order to unpack itself")
            self._fetch_pickles([key])
            self._loading.add(key)
            try:
                for need in sorted(self.labels[key].needs):
                    self.load(need)
                self.loaded[key] = _unpickle(*self._contents[key])
            finally:
                self._loading.discard(key)
        return self.loaded[key][0]

    def bind(self, names: Iterable[str]) -> None:
        """Unpickle and bind those of these names that are due.

        A value's own `__setstate__` may read a global that is still to come, so each is tried
        twice.
        """
        later = [name for name in list(names) if not self._bind(name, last_try=False)]
        for name in later:
            self._bind(name, last_try=True)

    def _bind(self, name: str, *, last_try: bool) -> bool:
        """Bind or withhold one name. Returns False if it is to be tried again."""
        if name not in self.due:
            return True
        serial, key = self.due[name]
        try:
            value = self.load(key)
        except Exception as error:
            if isinstance(error, NameError) and not last_try:
                return False
            self._withhold(name, str(unpack_failure(scripts.bare(name), error, is_global=True)))
        else:
            variables[name], self.held[name], self._bound[name] = value, serial, key
            self.refused.pop(name, None)
            self.withheld.discard(name)
        self.due.pop(name, None)
        return True

    def bind_with_all_they_read(self, names: Iterable[str]) -> None:
        """Bind these names ahead of their turn, after the due names that their code reads."""
        found: dict[str, None] = {}
        waiting, seen = list(names), set[int]()
        while waiting:
            if (name := waiting.pop()) in self.due and name not in found:
                found[name] = None
                keys = self._with_needs([self.due[name].key]) - seen
                seen |= keys
                waiting += (read for key in keys for read in self.labels[key].names)
        self.bind(reversed(found))

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """Let a block use throwaway copies: what it binds is bound afresh afterwards."""
        due, loaded = dict(self.due), set(self.loaded)
        yield
        for key in self.loaded.keys() - loaded:
            self._fetch_pickles([key])
            identity.unfilled.update(self.labels[key].tokens)
            _scraps.append(self.loaded.pop(key))
        self.due |= due

    @contextlib.contextmanager
    def for_one_task(self, is_lasting: Callable[[object], bool]) -> Iterator[None]:
        """Remove what is delivered or assigned in a block as it ends, to be delivered afresh.

        `is_lasting` picks the unpacked objects that stay, besides the steps.
        """
        before: set[str] = set()
        small: Contents = {}  # Not worth asking for again.

        def note() -> None:
            before.update(variables.copy())
            small.update(
                {k: p for k, p in self._contents.items() if k in self.labels and p.is_small}
            )

        self.after_delivery.append(note)
        try:
            yield
        finally:
            with self.lock:
                if note in self.after_delivery:  # The delivery failed.
                    self.after_delivery.remove(note)
                assigned = variables.copy().keys() - before if before else set()
                self._unbind({n for n in self._bound if n[0] != "<"} | assigned, is_lasting)
                self._contents = small

    def _unbind(self, names: set[str], is_lasting: Callable[[object], bool]) -> None:
        """Remove these names, and forget every loaded pickle but the steps and the lasting ones.

        Classes and functions that are still alive are marked to be filled again by their next copy.
        """
        for name in names - self.protected:
            if not scripts.is_special(scripts.bare(name)):
                variables.discard(name)
            self.held.pop(name, None)
            self._bound.pop(name, None)
        self.withheld.clear()
        self.refused.clear()
        dropped = {
            key
            for key, (root, _) in self.loaded.items()
            if key not in self._steps_run and not is_lasting(root)
        }
        tokens = [token for key in dropped for token in self.labels[key].tokens]
        self.loaded = {key: pair for key, pair in self.loaded.items() if key not in dropped}
        tokens += (identity.known_token(root) or "" for root, _ in self._requested.values())
        self._requested.clear()
        identity.unfilled.update(token for token in tokens if identity.find(token) is not None)

    def _forget_unused(self, manifest: Manifest) -> None:
        """Free the pickles that neither the manifest nor any bound name rests on."""
        _scraps.clear()
        self._bound = {
            name: key
            for name, key in self._bound.items()
            if name[0] != "<" or name in manifest.bindings
        }
        used = self._with_needs([*self._bound.values(), *manifest.labels, *self.pinned])
        self.labels = {key: label for key, label in self.labels.items() if key in used}
        self.loaded = {key: pickled for key, pickled in self.loaded.items() if key in used}

    def fetch(self, names: list[str], tokens: list[str], *, rebinding: bool = False) -> None:
        """Ask the parent for names and definitions, and for what they reach."""
        self.request(FetchGlobals(names, tokens, rebinding), tokens, rebinding=rebinding)

    def request(
        self, request: Request[Manifest], tokens: Iterable[str] = (), *, rebinding: bool = False
    ) -> None:
        """Send a request whose reply is a manifest, and bind what is new in that.

        The pickles that define `tokens` are loaded too, whether or not a name is bound to them.
        """
        if not host.ask:
            return
        with self.unpacking():
            manifest = host.ask(request)
            already_due, unlisted = set(self.due), set(manifest.steps).difference(self.labels)
            self._expect(manifest, rebinding=rebinding)
            self.bind([name for name in reversed(self.due) if name not in already_due])
            for key, label in manifest.labels.items():
                if not set(tokens).isdisjoint(label.tokens):
                    self.load(key)
                    # A class that was sent on request is in no later manifest.
                    if key in unlisted and not manifest.bindings:
                        self._requested[key] = self.loaded.pop(key)
                        del self.labels[key]

    def make_present(self, name: str) -> str | None:
        """Get a name if the notebook has it. Returns why not, if it cannot cross."""
        with self.lock:
            if name not in variables and name not in self.refused:
                if name in self.due:
                    self.bind_with_all_they_read([name])
                elif name in self.withheld or not (
                    name in self.held
                    or name in self._absent
                    or scripts.bare(name) in vars(builtins)
                ):
                    self.fetch([name], [])
                    self._absent.add(name)
            return None if name in variables else self.refused.get(name)

    def is_as_received(self, name: str) -> bool:
        """Whether a name still has the object that it was sent."""
        loaded = self.loaded.get(self._bound.get(name, 0))
        return loaded is not None and loaded[0] is variables.get(name, serials.MISSING)

    def definition(self, token: str) -> Any:
        """Return the class or function with this token, loading or fetching it. None if unknown."""
        with self.unpacking():
            for key, label in list(self.labels.items()):
                if token in label.tokens and key not in self._loading:
                    self.load(key)
            is_outdated = token in identity.unfilled and not self._loading
            if is_outdated or identity.find(token) is None:
                self.fetch([], [token])
            return identity.find(token)


receiver = GlobalsReceiver()  # `become_worker` empties it in place, as other modules import it.
_scraps: list[object] = []  # Keeps scratch definitions alive until they have been filled again.


def global_value(name: str) -> object:
    """Return a global, from the parent if need be. Raises `KeyError` or `TransferError`."""
    if refusal := receiver.make_present(name):
        raise TransferError(refusal)
    return variables[name]


def resolve(token: str | None, qualname: str) -> object:
    """Return this process's own version of a class or a function. Pickles call this."""
    found = identity.find(token)
    if found is not None and token not in identity.unfilled:
        return found
    if token and host.in_worker:
        found = receiver.definition(token)
    if found is None and qualname:  # Inherited by fork, made by a setup cell, or since redefined.
        with contextlib.suppress(KeyError):
            global_value(qualname.partition(".")[0])
        found = identity.look_up(variables, qualname)
        if token and host.in_worker and identity.is_definition(found):
            identity.adopt(found, token)
    if found is None:
        raise TransferError(
            f"{scripts.bare(qualname) or 'A class'} is no longer defined in the notebook."
        )
    return found


def require(sender_pid: int, wanted: dict[str, tuple[int, list[object]]]) -> None:
    """Bring the globals of a function from a queue up to what they were when it was put.

    `wanted` has each name's serial number, and a list that holds its value if that is small.
    """
    if not host.in_worker:
        return
    with receiver.lock:
        held, namespace = receiver.held, variables
        from_parent = sender_pid == parent_pid[0]
        newer = {
            name: (serial, small)
            for name, (serial, small) in wanted.items()
            if name not in receiver.protected and held.get(name) != serial
            if (name not in namespace and name not in receiver.refused)
            or (from_parent and name in held and serial > receiver.at_start.get(name, 0))
        }
        lacking = [
            n for n, (serial, small) in newer.items() if not small and serial > held.get(n, 0)
        ]
        if lacking or (newer and not from_parent):
            receiver.fetch(list(newer), [], rebinding=from_parent)
        for name, (serial, small) in newer.items():
            if small and from_parent:
                namespace[name], held[name] = small[0], serial


parent_pid = [0]  # Set by `become_worker`.


class _AskingBuiltins(dict[str, Any]):
    """Built-ins that ask the parent for any name that they lack.

    Python looks here for a name that a function's globals lack. That is slower than with the real
    built-ins, so few functions are given these.
    """

    prefix = ""  # Of the script whose functions use it.

    def __missing__(self, name: str) -> object:
        if name in vars(builtins) and self.prefix + name not in receiver.withheld:
            return vars(builtins)[name]
        return global_value(self.prefix + name)


_asking: dict[str, _AskingBuiltins] = {}  # By script's prefix. Each is made on first use.


def asking_builtins(prefix: str = "") -> _AskingBuiltins:
    """Return the built-ins that ask for the notebook's missing globals, or for a script's."""
    if prefix not in _asking:
        asking = _asking[prefix] = _AskingBuiltins(vars(builtins))
        asking.prefix = prefix
        asking["hash"] = hashes.watched_hash
    return _asking[prefix]


def _mentions(code: CodeType, names: set[str]) -> bool:
    inner = (_mentions(c, names) for c in code.co_consts if isinstance(c, CodeType))
    return not names.isdisjoint(code.co_names) or any(inner)


def _builtins_for(code: CodeType, prefix: str) -> dict[str, object] | None:
    """Choose the built-ins of a function that is being unpickled. None if no choice is needed."""
    # If a global that is still to come fails to unpack, a built-in must not take its place.
    lacking = receiver.withheld | (receiver.due.keys() & vars(builtins).keys())
    if not (lacking or _asking):
        return None
    doubtful = {name for home, name in map(scripts.split, lacking) if home == prefix}
    doubtful |= {"eval", "exec", "hash"} if _asking else set()
    return asking_builtins(prefix) if _mentions(code, doubtful) else vars(builtins)


class Main(ModuleType):
    """A worker's `__main__`. Plain pickle finds the notebook's classes through it."""

    def __getattr__(self, name: str) -> Any:
        if name[:2] != "__":
            with contextlib.suppress(KeyError):
                return global_value(_prefix_of(vars(self)) + name)
        raise AttributeError(f"module '__main__' has no attribute {name!r}")


def _prefix_of(namespace: dict[str, object]) -> str:
    script = scripts.of_namespace(namespace)
    return script.prefix if script else ""


def become_worker(
    parent: int, inherited: dict[str, int] | None, script: scripts.Heading | None
) -> None:
    """Make this process a worker. `inherited` is for a forked one, which keeps its namespace.

    `script` is the heading of the one that is running as `__main__` in the parent, if any.
    """
    parent_pid[0] = parent
    definitions.builtins_for[:] = [_builtins_for]
    GlobalsReceiver.__init__(receiver)
    if inherited is None:
        # The same module, emptied: libraries that were imported ahead of time hold on to it.
        main = sys.modules["__mp_main__"] = sys.modules["__main__"]
        vars(main).clear()
        vars(main).update(vars(ModuleType("__main__")), __builtins__=builtins)
        main.__class__ = Main
        host.main_namespace, host.hidden = vars(main), {}
        if script:
            main = scripts.module_for(*script)
            sys.modules["__main__"] = sys.modules["__mp_main__"] = main
            main.__class__, main.__spec__ = Main, None
        vars(builtins).setdefault(
            "display", lambda *values, **_: [print(v) for v in values] and None
        )
    else:
        identity.after_fork()
        receiver.held, receiver.forked_at = dict(inherited), serials.now()
        if type(main := sys.modules["__main__"]) is ModuleType:
            main.__class__ = Main


def explain_missing(error: BaseException) -> BaseException:
    """Turn a `NameError` for something that the notebook has into an error that says why.

    Any other error is returned as it is.
    """
    name = getattr(error, "name", None) if type(error) is NameError else None
    if not name or not host.in_worker:
        return error
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    qualified = (_prefix_of(frames[-1].f_globals) if frames else "") + name
    if qualified in variables or qualified in receiver.held:
        return error
    with log.ignoring(OSError, EOFError, doing="asking for a global"):
        reason = receiver.make_present(qualified)
        if reason is None and qualified in variables:
            fix = f"name `{name}` in the task's own code, or pass it as an argument"
            reason = message(
                f"{name} was not sent, as nothing showed that it is used.", to_fix_it=fix
            )
        if reason:
            return TransferError(reason).with_traceback(error.__traceback__)
    return error


@contextlib.contextmanager
def protecting(stores: set[str]) -> Iterator[None]:
    """Keep the names that an initializer sets in this block from ever being overwritten.

    `stores` are the globals that its code assigns, which count even if their values stay the same.
    """
    before = variables.copy()
    yield
    now = variables.copy()
    changed = {
        name for name, value in now.items() if before.get(name, serials.MISSING) is not value
    }
    fetched = {name for name in changed - before.keys() if name in receiver.held}
    receiver.protected |= (changed - fetched) | (stores & now.keys())


if sys.platform != "win32":  # A thread that held the lock is not there in a forked child.
    os.register_at_fork(after_in_child=lambda: setattr(receiver, "lock", threading.RLock()))
