"""Copies loggers' levels, handlers and filters, and the switches of `logging` itself, to workers.

A worker must end up with each handler once, though its own imports add some of them again:

- A library's logger is sent only the handlers and filters that the user seems to have added.
- A handler that a user's module added as it was imported is sent as a copy. If the worker imports
  that module too, the handler that this makes replaces the copy.
- Where such a handler should not be copied, an `_Importer` is sent in its place.
- A handler whose listener is a thread of the kernel is left out, so a worker can set up its own.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from mpnb.base.patching import patcher
from mpnb.namespace import ownership
from mpnb.serialize import paths
from mpnb.state.modules import import_hook
from mpnb.state.settings import Entries, Setting, Table, accessors, when_imported

Key = tuple[str | None, str]  # A logger's name, and one of its attributes.

_DEFAULTS = {"level": logging.NOTSET, "propagate": True, "disabled": False}
_KERNEL_LOGGER = "IPKernelApp"

# For each handler that the import of a user's module added, the name of that module.
_makers: weakref.WeakKeyDictionary[logging.Handler, str] = weakref.WeakKeyDictionary()
# In a worker, the handlers that are copies of the notebook's.
_copies: weakref.WeakSet[logging.Handler] = weakref.WeakSet()


@dataclass
class Attached:
    """The handlers, or the filters, of one logger.

    Each delivery makes new copies of the parts, so two of these are compared by their descriptions.
    """

    description: list[object]
    to_library: bool  # Whether the logger is a library's, whose own parts are left out.
    parts: list[object] = field(compare=False)


def _describe(part: object) -> tuple[object, ...]:
    """Summarise a handler or a filter: its id, its plain attributes, its formatter and filters."""
    inner = [getattr(part, "formatter", None), *getattr(part, "filters", ())]
    plain = [item for item in getattr(part, "__dict__", {}).items() if type(item[1]) in paths.ATOMS]
    return id(part), plain, [_describe(each) for each in inner if each is not None]


def _is_library_logger(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    return package in sys.modules and package != "__main__" and not ownership.is_users(package)


def _has_users_code(handler: logging.Handler) -> bool:
    return any(map(ownership.is_users_code, [handler, handler.formatter, *handler.filters]))


def _is_users(part: object) -> bool:
    """Whether a handler or a filter on a library's logger seems to have been added by the user.

    The others are not sent, since the library adds them again when the worker imports it.
    """
    if not isinstance(part, logging.Handler):
        return ownership.is_users_code(part)
    formatted_by = type(part.formatter).__module__
    if type(part) is logging.StreamHandler and formatted_by in ("logging", "builtins"):
        return True
    return (
        _has_users_code(part)
        or isinstance(part, logging.FileHandler)
        or type(part).__module__ == "logging.handlers"
    )


class _Importer(logging.Handler):
    """Stands in for a handler that only the import of a user's module can make.

    Its first record makes it import that module, and is passed on to the handlers that this adds.
    """

    def __init__(self, module: str) -> None:
        super().__init__()
        self.maker = module

    def handle(self, record: logging.LogRecord) -> bool:
        before = {logger: list(logger.handlers) for logger in _loggers() if self in logger.handlers}
        importlib.import_module(self.maker)
        for logger, old in before.items():
            for handler in logger.handlers:
                is_new = handler not in old and not any(_is_twin(handler, each) for each in old)
                if is_new and record.levelno >= handler.level:
                    handler.handle(record)
        return True


def _needs_its_import(part: object) -> bool:
    """Whether a handler must be made by its module's import, and not copied.

    A copy of a queue's handler would lack its listener. A copy that holds the user's classes would
    import the module in every worker.
    """
    if not (isinstance(part, logging.Handler) and part in _makers):
        return False
    return _has_users_code(part) or hasattr(part, "queue")


def _would_lose_records(part: object) -> bool:
    """Whether a handler feeds a thread's queue that no import made, so no worker would read it."""
    queue = getattr(part, "__dict__", {}).get("queue")
    is_threads = type(queue).__module__ in ("queue", "_queue")
    return isinstance(part, logging.Handler) and is_threads and part not in _makers


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _is_twin(one: logging.Handler, other: logging.Handler) -> bool:
    """Whether two handlers do the same job: they have one class, and one file or none."""
    files = (getattr(handler, "baseFilename", None) for handler in (one, other))
    return type(one) is type(other) and len(set(files)) == 1


@contextlib.contextmanager
def _around_import(module: str) -> Iterator[None]:
    """Note the handlers that the import of a user's module adds.

    In a worker, they replace that module's `_Importer`s and the copies of the notebook's handlers.
    They take a copy's level and formatter.
    """
    before = {logger: list(logger.handlers) for logger in _loggers() if logger.handlers}
    for logger, handlers in before.items():
        others = [h for h in handlers if not (isinstance(h, _Importer) and h.maker == module)]
        if len(others) < len(handlers):
            # This is a new list, since a record may be on its way through the old one.
            logger.handlers = others
    yield
    for logger in _loggers():
        added = [h for h in logger.handlers if h not in before.get(logger, ()) and h not in _copies]
        for handler in added:
            _makers.setdefault(handler, module)
            twins = (h for h in logger.handlers if h in _copies and _is_twin(h, handler))
            if twin := next(twins, None):
                handler.level, handler.formatter = twin.level, twin.formatter
                logger.handlers = [h for h in logger.handlers if h is not twin]


def _prefer_own_handlers(logger: logging.Logger, parts: list[Any]) -> list[object]:
    """Return the notebook's handlers, with any that this worker's imports have made swapped in."""
    own = [handler for handler in logger.handlers if handler in _makers]
    _copies.update(part for part in parts if isinstance(part, logging.Handler))
    result = []
    for part in parts:
        if isinstance(part, _Importer) and part.maker in sys.modules:
            result += [h for h in own if _makers[h] == part.maker and h not in result]
        else:
            twins = (h for h in own if _is_twin(h, part) and h not in result)
            result.append(next(twins, part))
    return list(dict.fromkeys(result))


def _read_loggers(module: ModuleType) -> dict[Key, object]:
    """Return an entry for each attribute of each logger that differs from its default."""
    values: dict[Key, object] = {}
    for name, logger in [(None, module.root), *list(module.root.manager.loggerDict.items())]:
        if type(logger) is logging.PlaceHolder or name == _KERNEL_LOGGER:
            continue
        if logger.level or logger.disabled or not logger.propagate:
            for attribute, default in _DEFAULTS.items():
                if (value := getattr(logger, attribute)) != default:
                    values[name, attribute] = value
        if logger.handlers or logger.filters:
            library = _is_library_logger(name)
            for kind in "handlers", "filters":
                parts = [p for p in getattr(logger, kind) if not library or _is_users(p)]
                if parts := [p for p in parts if not _would_lose_records(p)]:
                    sent = [_Importer(_makers[p]) if _needs_its_import(p) else p for p in parts]
                    values[name, kind] = Attached([*map(_describe, parts)], library, sent)
    return values


def _put(module: ModuleType, key: Key, value: Any) -> None:
    name, kind = key
    logger = module.getLogger(name)
    if kind == "level":
        logger.setLevel(value)
    elif kind in _DEFAULTS:
        setattr(logger, kind, value)
    elif not value.to_library:
        parts = _prefer_own_handlers(logger, value.parts) if kind == "handlers" else value.parts
        getattr(logger, kind)[:] = parts
    else:
        _attach(logger, kind, value.parts)
        # Attach them again after the library's import. What it adds then may be among these
        # parts, and must not be there twice.
        when_imported(str(name).partition(".")[0], lambda _: _attach(logger, kind, value.parts))


def _attach(logger: logging.Logger, kind: str, parts: list[object]) -> None:
    """Replace the user's handlers or filters on a library's logger, and keep the library's own."""
    attached = getattr(logger, kind)
    parts = _prefer_own_handlers(logger, parts) if kind == "handlers" else parts
    kept = [part for part in attached if not (_is_users(part) or type(part) is _Importer)]
    attached[:] = kept + parts


def _drop(module: ModuleType, key: Key) -> None:
    name, kind = key
    _put(module, key, _DEFAULTS.get(kind, Attached([], _is_library_logger(name), [])))


def _apply_disabled_level(module: ModuleType, level: int) -> None:
    if level != module.root.manager.disable:
        module.disable(level)


SETTINGS: Table = {
    "logging level names": Entries(
        "logging",
        lambda m: dict(m._levelToName),
        lambda m, level, name: m.addLevelName(level, name),
    ),
    "log record factory": accessors("logging", "getLogRecordFactory", "setLogRecordFactory"),
    "logger class": accessors("logging", "getLoggerClass", "setLoggerClass"),
    "logging configuration": Entries(
        "logging", _read_loggers, _put, _drop, should_restore=lambda key: key[1] in _DEFAULTS
    ),
    "disabled logging level": Setting(
        "logging", lambda m: m.root.manager.disable, _apply_disabled_level
    ),
    "logging of warnings": Setting(
        "logging", lambda m: m._warnings_showwarning is not None, lambda m, v: m.captureWarnings(v)
    ),
}


def patch() -> None:
    patcher.insert(
        "the watch on imports' handlers", lambda: import_hook.around_own_import, 0, _around_import
    )
    # The first call is slow. A template that makes it here saves each of its children the time.
    ownership.is_users("logging")
