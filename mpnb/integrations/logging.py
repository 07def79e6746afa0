"""Loggers' levels, handlers and filters, and the switches of `logging` itself."""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from mpnb.namespace import ownership
from mpnb.serialize import paths
from mpnb.state.settings import Entries, Setting, Table, accessors, when_imported

Key = tuple[str | None, str]  # A logger's name, and one of its attributes.

_DEFAULTS = {"level": logging.NOTSET, "propagate": True, "disabled": False}
_KERNELS_OWN = "IPKernelApp"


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
                    values[name, kind] = Attached([*map(_describe, parts)], library, parts)
    return values


def _put(module: ModuleType, key: Key, value: Any) -> None:
    name, kind = key
    logger = module.getLogger(name)
    if kind == "level":
        logger.setLevel(value)
    elif kind in _DEFAULTS:
        setattr(logger, kind, value)
    elif not value.to_library:
        getattr(logger, kind)[:] = value.parts
    else:
        _attach(logger, kind, value.parts)
        # What the library adds as it is imported is among these, and must not be there twice.
        when_imported(str(name).partition(".")[0], lambda _: _attach(logger, kind, value.parts))


def _attach(logger: logging.Logger, kind: str, parts: list[Any]) -> None:
    attached = getattr(logger, kind)
    attached[:] = [part for part in attached if not _is_users(part)] + parts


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
    "logging configuration": Entries("logging", _read_loggers, _put, _drop),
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
    ownership.is_users("logging")  # The first call is slow. Here a template makes it for all.
