"""Loggers' levels, handlers and filters, and the switches of `logging` itself."""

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
_KERNELS_OWN = "IPKernelApp"

# The own module whose import added each handler.
_makers: weakref.WeakKeyDictionary[logging.Handler, str] = weakref.WeakKeyDictionary()
_copies: weakref.WeakSet[logging.Handler] = weakref.WeakSet()  # In a worker, of the notebook's.


@dataclass
class Attached:
    """Handlers or filters. Each delivery makes new copies, so a description is what is compared."""

    description: list[Any]
    to_library: bool
    parts: list[Any] = field(compare=False)


def _describe(part: Any) -> tuple[object, ...]:
    inner = [getattr(part, "formatter", None), *getattr(part, "filters", ())]
    plain = [item for item in getattr(part, "__dict__", {}).items() if type(item[1]) in paths.ATOMS]
    return id(part), plain, [_describe(each) for each in inner if each is not None]


def _is_librarys(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    return package in sys.modules and package != "__main__" and not ownership.is_users(package)


def _is_users(part: Any) -> bool:
    """A library gives its loggers its own handlers and filters again when it is imported."""
    if not isinstance(part, logging.Handler):
        return ownership.is_users_code(part)
    formatted_by = type(part.formatter).__module__
    if type(part) is logging.StreamHandler and formatted_by in ("logging", "builtins"):
        return True
    own = any(map(ownership.is_users_code, [part, part.formatter, *part.filters]))
    return (
        own or isinstance(part, logging.FileHandler) or type(part).__module__ == "logging.handlers"
    )


class _Importer(logging.Handler):
    """Stands for a handler that only an own module's import can make, until a record needs it."""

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


def _needs_its_import(part: Any) -> bool:
    """A copy would lack its listener, or its classes would import the module in every worker."""
    if not (isinstance(part, logging.Handler) and part in _makers):
        return False
    is_own = any(map(ownership.is_users_code, [part, part.formatter, *part.filters]))
    return is_own or hasattr(part, "queue")


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _is_twin(one: logging.Handler, other: logging.Handler) -> bool:
    files = (getattr(handler, "baseFilename", None) for handler in (one, other))
    return type(one) is type(other) and len(set(files)) == 1


@contextlib.contextmanager
def _around_import(module: str) -> Iterator[None]:
    """Notes the handlers that an own module adds. In a worker they replace their copies."""
    before = {logger: list(logger.handlers) for logger in _loggers() if logger.handlers}
    for logger, handlers in before.items():
        if any(isinstance(h, _Importer) and h.maker == module for h in handlers):
            # In a new list, since a record may be on its way through the old one.
            logger.handlers = [
                h for h in handlers if not (isinstance(h, _Importer) and h.maker == module)
            ]
    yield
    for logger in _loggers():
        for handler in [
            h for h in logger.handlers if h not in before.get(logger, ()) and h not in _copies
        ]:
            _makers.setdefault(handler, module)
            if twin := next(
                (h for h in logger.handlers if h in _copies and _is_twin(h, handler)), None
            ):
                handler.level, handler.formatter = twin.level, twin.formatter
                logger.handlers = [h for h in logger.handlers if h is not twin]


def _beside_its_own(logger: logging.Logger, parts: list[Any]) -> list[Any]:
    """The notebook's handlers, with the worker's own in place of those that its imports made."""
    own = [handler for handler in logger.handlers if handler in _makers]
    _copies.update(part for part in parts if isinstance(part, logging.Handler))
    result = []
    for part in parts:
        if isinstance(part, _Importer) and part.maker in sys.modules:
            result += [h for h in own if _makers[h] == part.maker and h not in result]
        else:
            result.append(next((h for h in own if _is_twin(h, part) and h not in result), part))
    return list(dict.fromkeys(result))


def _read_loggers(module: ModuleType) -> dict[Key, object]:
    values: dict[Key, Any] = {}
    for name, logger in [(None, module.root), *list(module.root.manager.loggerDict.items())]:
        if type(logger) is logging.PlaceHolder or name == _KERNELS_OWN:
            continue
        if logger.level or logger.disabled or not logger.propagate:
            values |= {(name, n): v for n, d in _DEFAULTS.items() if (v := getattr(logger, n)) != d}
        if logger.handlers or logger.filters:
            library = _is_librarys(name)
            for kind in "handlers", "filters":
                if parts := [p for p in getattr(logger, kind) if not library or _is_users(p)]:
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
        parts = _beside_its_own(logger, value.parts) if kind == "handlers" else value.parts
        getattr(logger, kind)[:] = parts
    else:
        _attach(logger, kind, value.parts)
        # What the library adds as it is imported is among these, and must not be there twice.
        when_imported(str(name).partition(".")[0], lambda _: _attach(logger, kind, value.parts))


def _attach(logger: logging.Logger, kind: str, parts: list[Any]) -> None:
    attached = getattr(logger, kind)
    parts = _beside_its_own(logger, parts) if kind == "handlers" else parts
    attached[:] = [
        part for part in attached if not (_is_users(part) or type(part) is _Importer)
    ] + parts


def _drop(module: ModuleType, key: Key) -> None:
    name, kind = key
    _put(module, key, _DEFAULTS.get(kind, Attached([], _is_librarys(name), [])))


SETTINGS: Table = {
    "logging level names": Entries(
        "logging",
        lambda m: dict(m._levelToName),
        lambda m, level, name: m.addLevelName(level, name),
    ),
    "log record factory": accessors("logging", "getLogRecordFactory", "setLogRecordFactory"),
    "logger class": accessors("logging", "getLoggerClass", "setLoggerClass"),
    "logging configuration": Entries(
        "logging", _read_loggers, _put, _drop, is_put_back=lambda key: key[1] in _DEFAULTS
    ),
    "disabled logging level": Setting(
        "logging",
        lambda m: m.root.manager.disable,
        lambda m, level: level == m.root.manager.disable or m.disable(level),
    ),
    "logging of warnings": Setting(
        "logging", lambda m: m._warnings_showwarning is not None, lambda m, v: m.captureWarnings(v)
    ),
}


def patch() -> None:
    patcher.insert(
        "the watch on imports' handlers", lambda: import_hook.around_own_import, 0, _around_import
    )
    ownership.is_users("logging")  # The first call is slow. Here a template makes it for all.
