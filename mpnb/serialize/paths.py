"""Explain what cannot be pickled, by its path from the user's own name: `archive.codecs[0]`."""

from __future__ import annotations

import collections
import contextlib
import errno
import functools
import io
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from mpnb.base.errors import message, one_line
from mpnb.base.host import host
from mpnb.namespace import identity, serials
from mpnb.serialize.locating import OF_THIS_MACHINE, WRITABLE

Roots = list[tuple[str, Any]]
Naming = str | Callable[[], Roots]  # What the user calls a value, or its parts with their names.
Trail = tuple[str, Any, "Trail | None"]  # A step, the object that it reaches, and the steps before.

FILE: Any = io.IOBase.__base__  # The real base class: checking against the abstract one is slow.
ATOMS = frozenset({str, int, float, bool, complex, bytes, type(None)})
ATOM_IDS = frozenset(map(id, ATOMS))  # By id, since a metaclass may make its classes unhashable.
# What objects raise when they will not be pickled, besides what `TransferError` always is.
_REFUSALS = NotImplementedError, RecursionError, RuntimeError, AttributeError, ValueError
_TRANSPARENT = ("_parameters", "_buffers", "_modules")  # torch shows their items as attributes.


def _key_text(key: object) -> str:
    return repr(key)[:60] if type(key) in ATOMS or type(key) is tuple else "…"


def _children(value: Any) -> Iterator[tuple[str, object]]:
    """Yield each part of a value, after the text that leads to it, such as ".name" or "[0]"."""
    kind = type(value)
    if issubclass(kind, ModuleType) or (
        identity.is_definition(value) and identity.is_importable(value)
    ):
        return
    if issubclass(kind, dict):
        yield from ((f"[{_key_text(key)}]", item) for key, item in dict.copy(value).items())
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        yield from ((f".{name}", item) for name, item in zip(kind._fields, value, strict=False))
    elif issubclass(kind, list | tuple | collections.deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(list(value)))
    elif issubclass(kind, set | frozenset):
        yield from (("{…}", item) for item in list(value))
    elif kind is MethodType:
        yield ".__self__", value.__self__
    elif issubclass(kind, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif kind is FunctionType:
        code = value.__code__
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(value.__defaults__ or ()), strict=False))
        for name, default in (defaults | (value.__kwdefaults__ or {})).items():
            yield f"({name}=…)", default
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f".<locals>.{name}", cell.cell_contents
    with contextlib.suppress(AttributeError, TypeError):
        own = vars(value) if issubclass(kind, type) else object.__getattribute__(value, "__dict__")
        for name, item in list(own.items()):
            if name in _TRANSPARENT and isinstance(item, dict):
                yield from ((f"[{k}]" if k.isdigit() else f".{k}", v) for k, v in item.items())
            else:
                yield f".{name}", item
    for base in kind.__mro__:
        for name, slot in list(vars(base).items()) if "__slots__" in vars(base) else ():
            with contextlib.suppress(AttributeError):
                if type(slot) is MemberDescriptorType:
                    yield f".{name}", slot.__get__(value)
    if issubclass(kind, type):
        yield from (("", base) for base in value.__bases__)
    elif kind.__module__ == "__main__":
        yield "", kind


def walk(roots: Roots, limit: int, stop_at: Callable[[Any], bool] | None = None) -> Iterator[Trail]:
    """Yield a trail to each object under the roots, for at most `limit` objects.

    The walk is breadth first, so that each object is met by its shortest path.
    """
    waiting: collections.deque[Trail] = collections.deque(
        (name, value, None) for name, value in roots
    )
    seen: set[int] = set()
    while waiting and len(seen) < limit:
        trail = waiting.popleft()
        value = trail[1]
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield trail
        if not (stop_at and stop_at(value)):
            children = itertools.islice(_children(value), limit)
            waiting.extend((s, child, trail) for s, child in children if type(child) not in ATOMS)


def _steps(trail: Trail | None) -> list[tuple[str, object]]:
    steps = []
    while trail:
        step, value, trail = trail
        steps.append((step, value))
    return steps[::-1]


def text_of(trail: Trail) -> str:
    return "".join(step for step, _ in _steps(trail))


def _in_users_names(trail: Trail) -> tuple[str, str | None]:
    """Return the path from the first object on the trail that the notebook names, and that name."""
    namespace = host.main_namespace
    names = {id(namespace.get(name)): name for name in reversed(serials.user_names())}
    steps = _steps(trail)
    root_name, root = steps[0]
    if namespace.get(root_name) is root:  # Prefer this name to any other for the same object.
        names[id(root)] = root_name
    for index, (_, value) in enumerate(steps):
        if id(value) in names:
            rest = [step for step, _ in steps[index + 1 :]]
            name = names[id(value)]
            return name + "".join(rest if len(rest) < 20 else [*rest[:9], "…"]), name
    return text_of(trail), None


def type_name(value: object) -> str:
    kind = type(value)
    module = str(kind.__module__).lstrip("_")
    return kind.__name__ if module in ("builtins", "main__") else f"{module}.{kind.__name__}"


class Failure:
    """What could not be sent and why.

    The message says who needed the value, which is known only later, so its parts are kept apart.
    """

    def __init__(
        self, headline: str, cause: str | None, fix: str, culprit: object, error: Exception
    ) -> None:
        self.headline, self.cause, self.fix, self.culprit = headline, cause, fix, culprit
        # The `TransferError` will be an instance of this too, as the error would be without mpnb.
        self.kind = next((kind for kind in _REFUSALS if isinstance(error, kind)), None)

    def text(self, needed_by: str | None = None) -> str:
        return message(self.headline, because=self.cause, needed_by=needed_by, to_fix_it=self.fix)


class Refused(Exception):
    """Carries a `Failure` inside mpnb, until it is worded as a `TransferError`."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


WIDGET = "only the kernel can talk to a widget"
WITHOUT_WORKERS = "or run without workers: %mpnb single on"


def explain(error: Exception, culprit: object, roots: Roots, downward: bool) -> Refused:
    """Turn a pickler's error into a `Refused` that names the part at fault and gives advice.

    `culprit` is the last object that the pickler was given.
    """
    if isinstance(error, Refused):
        return Refused(error.failure)
    if isinstance(error, RecursionError | MemoryError):
        culprit = roots[0][1]
    trail = next((t for t in walk(roots, 300_000) if t[1] is culprit), None)
    path, name = _in_users_names(trail or (*roots[0], None))
    if trail is None:
        path = f"A part of {path}"
    cause: str | None = str(error) if type(error).__name__ == "PicklingError" else one_line(error)
    if isinstance(error, TypeError) and str(error).startswith("cannot pickle"):
        cause = None
    to_worker = downward or not host.in_worker
    is_global = bool(name and trail and roots[0][0] == name)
    fix = _advice(error, cause, name, to_worker=to_worker, is_global=is_global)
    where = "sent to a worker" if to_worker else "sent from a worker"
    headline = f"{path} ({type_name(culprit)}) cannot be {where}."
    return Refused(Failure(headline, cause, fix, culprit, error))


def _advice(
    error: Exception, cause: str | None, name: str | None, *, to_worker: bool, is_global: bool
) -> str:
    """Say what to do about an error. `is_global` means that the value sent was `name` itself."""
    if cause == OF_THIS_MACHINE and to_worker:
        return (
            "pass plain data in its place, have each worker make its own in an initializer,\n"
            "or make this pool outside the cluster's block"
        )
    if isinstance(error, MemoryError) or getattr(error, "errno", 0) in (errno.ENOSPC, errno.ENOMEM):
        fix = "free some memory or temporary disk space"
    elif cause == WRITABLE and to_worker:
        fix = "open a file for each worker, in a cell that starts with %%spawn_safe --setup"
    elif cause == WIDGET and to_worker:
        fix = (
            "give the task the widget's value, and update the widget in the cell as results come:\n"
            "for result in pool.imap(function, items): ..."
        )
    elif "through inheritance" in str(error):
        return "make it a global or an argument of the process, or use a Manager's"
    elif not to_worker:
        fix = "send back plain data in its place, or give it a copyreg reducer"
    elif is_global:
        fix = f"start the cell that makes `{name}` with %%spawn_safe, so each worker makes its own"
    else:
        fix = "make it in the worker, or make it a global of a %%spawn_safe cell"
    return f"{fix},\n{WITHOUT_WORKERS}"
