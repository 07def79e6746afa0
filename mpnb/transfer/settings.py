"""Settings of the whole process, which a forked child would have inherited.

Each is a pair of functions: one reads it in the notebook, the other applies it in the worker once
its module has been imported there.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from mpnb.base.patching import Patcher
from mpnb.transfer import identity, imports


class Setting(NamedTuple):
    module: str
    read: Callable[[Any], Any]
    apply: Callable[[Any, Any], object]


def accessors(module: str, getter: str, setter: str, *, keywords: bool = False) -> Setting:
    def apply(loaded: Any, value: Any) -> None:
        if keywords:
            getattr(loaded, setter)(**value)
        elif value != getattr(loaded, getter)():
            getattr(loaded, setter)(value)

    return Setting(module, lambda loaded: getattr(loaded, getter)(), apply)


def _read_filters(module: Any) -> list[Any]:
    # By name, so that a filter does not make the worker import a library that it would not have.
    return [
        (action, text, (c.__module__, c.__qualname__) if identity.is_importable(c) else c, *rest)
        for action, text, c, *rest in module.filters
    ]


def _apply_filters(module: Any, filters: list[Any]) -> None:
    def resolved() -> Any:
        for action, text, category, *rest in filters:
            if isinstance(category, tuple):
                category = identity.look_up(
                    getattr(sys.modules.get(category[0]), "__dict__", {}), category[1]
                )
            if category:
                yield action, text, category, *rest

    def add_late(_: object) -> None:
        module.filters[:0] = [entry for entry in resolved() if entry not in module.filters]

    module.resetwarnings()
    module.filters[:] = resolved()
    for name in {c[0] for _, _, c, *_ in filters if isinstance(c, tuple)}:
        if name not in sys.modules:  # To subtract the two would copy every page of the table.
            _waiting.when_imported(name, add_late)


def _is_librarys(logger: logging.Logger) -> bool:
    package = logger.name.partition(".")[0]
    return logger is not logging.root and package in sys.modules and not imports.is_users(package)


def _is_users_handler(handler: logging.Handler) -> bool:
    parts = [handler, handler.formatter, *handler.filters]
    standard = type(handler) is logging.StreamHandler and type(handler.formatter).__module__ in (
        "logging",
        "builtins",
    )
    own = any(type(part).__module__ == "__main__" for part in parts)
    return standard or own or isinstance(handler, logging.FileHandler)


def _read_logging(module: Any) -> Any:
    loggers = []
    for logger in [module.root, *list(module.root.manager.loggerDict.values())]:
        if not isinstance(logger, logging.Logger):
            continue
        handlers, filters = logger.handlers, logger.filters
        has_flags = logger.level or logger.disabled or not logger.propagate
        if not (has_flags or handlers or filters):
            continue
        library = _is_librarys(logger) or logger.name == "IPKernelApp"
        if library:  # It gives itself its own handlers again when it is imported.
            handlers = (
                [] if logger.name == "IPKernelApp" else [*filter(_is_users_handler, handlers)]
            )
            filters = [f for f in filters if getattr(f, "__module__", "") == "__main__"]
        if has_flags or handlers or filters:
            name = None if logger is module.root else logger.name
            flags = logger.level, logger.propagate, logger.disabled
            loggers.append((name, *flags, list(handlers), list(filters), library))
    capturing = module._warnings_showwarning is not None
    return loggers, module.root.manager.disable, dict(module._levelToName), capturing


def _apply_logging(module: Any, packed: Any) -> None:
    loggers, disable, level_names, capturing = packed
    for level, name in level_names.items():
        module.addLevelName(level, name)
    levels_changed = disable != module.root.manager.disable
    for name, level, propagate, disabled, handlers, filters, library in loggers:
        logger = module.getLogger(name)
        levels_changed |= logger.level != level
        logger.level, logger.propagate, logger.disabled = level, propagate, disabled
        if not library:
            logger.handlers[:], logger.filters[:] = handlers, filters
            continue
        if name.partition(".")[0] in sys.modules:
            kept = [handler for handler in logger.handlers if not _is_users_handler(handler)]
            logger.handlers[:] = kept + handlers
        logger.filters += filters
    if levels_changed:
        module.disable(disable)  # Which also clears the cached levels.
    module.captureWarnings(capturing)


def _from_cells(table: dict[Any, Any]) -> dict[Any, Any]:
    is_users = imports.is_users_code
    return {
        key: value
        for key, value in list(table.items())
        if (is_users(value) or is_users(key)) and getattr(value, "__name__", "") != "reduce_ctype"
    }


def _read_pandas(module: Any) -> dict[str, Any]:
    config = module._config.config
    changed = {}
    for key, option in config._registered_options.items():
        value = functools.reduce(dict.get, key.split("."), config._global_config)
        if value != option.defval and key not in config._deprecated_options:
            changed[key] = value
    return changed


def _read_matplotlib(module: Any) -> dict[str, Any]:
    original = dict(dict.items(module.rcParamsOrig))
    changed = {k: v for k, v in dict.items(module.rcParams) if v is not original.get(k)}
    if str(changed.get("backend")).lower() not in ("agg", "cairo", "pdf", "pgf", "ps", "svg"):
        changed.pop("backend", None)  # It needs a window or a kernel.
    return changed | {"interactive": False}


def _read_dialects(module: Any) -> dict[str, Any]:
    fields = "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace"
    return {
        name: {field: getattr(module.get_dialect(name), field) for field in fields.split()}
        for name in module.list_dialects()
    }


def _apply_locale(module: Any, name: str) -> None:
    with contextlib.suppress(module.Error):
        module.setlocale(module.LC_ALL, name)


def _read_signals(module: Any) -> dict[int, Any]:
    numbers = module.valid_signals() - {module.SIGINT}
    return _from_cells({int(number): module.getsignal(number) for number in numbers})


def _apply_signals(module: Any, handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        module.signal(number, handler)


SETTINGS: dict[str, Setting] = {
    "signal handlers": Setting("_signal", _read_signals, _apply_signals),
    "recursion limit": accessors("sys", "getrecursionlimit", "setrecursionlimit"),
    "integer digits": accessors("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "socket timeout": accessors("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "decimal context": accessors("decimal", "getcontext", "setcontext"),
    "csv field limit": accessors("csv", "field_size_limit", "field_size_limit"),
    "csv dialects": Setting(
        "csv", _read_dialects, lambda m, d: [m.register_dialect(n, **f) for n, f in d.items()]
    ),
    "locale": Setting("locale", lambda m: m.setlocale(m.LC_ALL), _apply_locale),
    "warning filters": Setting("warnings", _read_filters, _apply_filters),
    "logging configuration": Setting("logging", _read_logging, _apply_logging),
    "copyreg reducers": Setting(
        "copyreg",
        lambda _: _from_cells(copyreg.dispatch_table),
        lambda _, table: copyreg.dispatch_table.update(table),
    ),
    "ForkingPickler reducers": Setting(
        "multiprocessing.reduction",
        lambda m: _from_cells(m.ForkingPickler._extra_reducers),
        lambda m, table: m.ForkingPickler._extra_reducers.update(table),
    ),
    "sqlite3 converters": Setting(
        "sqlite3",
        lambda m: (
            _from_cells(m.converters),
            {k[0]: v for k, v in _from_cells(m.adapters).items()},
        ),
        lambda m, t: (m.converters.update(t[0]), [m.register_adapter(*a) for a in t[1].items()]),
    ),
    "NumPy error handling": accessors("numpy", "geterr", "seterr", keywords=True),
    "NumPy printing": accessors("numpy", "get_printoptions", "set_printoptions", keywords=True),
    "pandas options": Setting(
        "pandas", _read_pandas, lambda m, options: [m.set_option(*o) for o in options.items()]
    ),
    "scikit-learn configuration": accessors("sklearn", "get_config", "set_config", keywords=True),
    "matplotlib rcParams": Setting(
        "matplotlib", _read_matplotlib, lambda m, values: dict.update(m.rcParams, values)
    ),
}

_waiting = Patcher()


def read() -> dict[str, Any]:
    values = {}
    for name, setting in SETTINGS.items():
        if module := sys.modules.get(setting.module):
            with contextlib.suppress(AttributeError):  # A version that keeps it somewhere else.
                values[name] = setting.module, setting.read(module)
    return values


def apply(values: dict[str, Any]) -> None:
    for name, (module_name, value) in values.items():
        when_imported(module_name, functools.partial(_apply, name, value))


def _apply(name: str, value: Any, module: Any) -> None:
    setting = SETTINGS[name]  # Which for torch is there only once torch is.
    if setting.module == "warnings":
        setting.apply(module, value)
        return
    with warnings.catch_warnings():  # The notebook has already heard about deprecated ones.
        warnings.simplefilter("ignore")
        setting.apply(module, value)


def when_imported(module: str, action: Callable[[Any], object]) -> None:
    _waiting.when_imported(module, action)
