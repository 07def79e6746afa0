"""Copies the settings of the interpreter, the operating system and the standard library."""

from __future__ import annotations

import ctypes
import importlib
import operator
import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mpnb.base import collector, deferred
from mpnb.namespace.cells import record
from mpnb.namespace.ownership import is_users_code
from mpnb.serialize import lazy_imports
from mpnb.state import surroundings
from mpnb.state.settings import Entries, Setting, Table, accessors, attribute
from mpnb.system import machine

_CATEGORIES = "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"
_DECIMAL = "prec", "rounding", "Emin", "Emax", "capitals", "clamp"
_DIALECT = (
    "delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting",
    "skipinitialspace", "strict",
)  # fmt: skip
_LIMITS = "AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK"


def _registry(
    module: str,
    path: str,
    wanted: Callable[[Any, Any], object],
    register: Callable[[Any, Any, Any], object] | None = None,
) -> Entries:
    """Make a setting of the `wanted` items in the dict at `module.path`.

    `register` adds an item, where assigning it is not enough. When an item is dropped, the one that
    it had replaced comes back.
    """
    table = operator.attrgetter(path)
    replaced: dict[object, object] = {}
    # All the items at the last reading, and the wanted ones among them, since `wanted` is slow.
    last: list[dict[object, object]] = [{}, {}]

    def read(loaded: object) -> dict[Any, Any]:
        if (items := dict(table(loaded))) != last[0]:
            last[:] = items, {key: value for key, value in items.items() if wanted(key, value)}
        return dict(last[1])

    def put(loaded: object, key: object, value: object) -> None:
        if key in table(loaded) and not wanted(key, table(loaded)[key]):
            replaced[key] = table(loaded)[key]
        if register:
            register(loaded, key, value)
        else:
            table(loaded)[key] = value

    def drop(loaded: ModuleType, key: object) -> None:
        table(loaded).pop(key, None)
        if key in replaced:
            table(loaded)[key] = replaced.pop(key)

    return Entries(module, read, put, drop, starts_empty=True)


def _is_users_reducer(kind: type, reducer: object) -> bool:
    is_users = is_users_code(reducer) or is_users_code(kind)
    return is_users and getattr(reducer, "__name__", "") != "reduce_ctype"


def _is_added_to_sqlite(_key: object, function: Callable[..., object]) -> bool:
    # IPython adds one for its history, and a worker would have to import IPython to have it.
    return not str(getattr(function, "__module__", "")).startswith(("sqlite3.", "IPython."))


def _register_adapter(sqlite3: ModuleType, key: tuple[type, type], adapter: object) -> None:
    sqlite3.register_adapter(key[0], adapter)  # Which also sets a flag in C for the basic types.


def _read_signals(module: ModuleType) -> dict[int, object]:
    """Return the signal handlers that are the user's code, except that of SIGINT."""
    handlers = {n: module.getsignal(n) for n in range(1, module.NSIG) if n != module.SIGINT}
    return {n: h for n, h in handlers.items() if callable(h) and is_users_code(h)}


def _apply_umask(module: ModuleType, mask: int | None) -> None:
    if mask is not None:
        module.umask(mask)


# To read the size with `threading.stack_size()` would set it to 0, while other threads run.
_stack_size = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_get_stacksize", ctypes.pythonapi))


def _read_tracing(module: ModuleType) -> int:
    """Return how many frames `tracemalloc` keeps, or 0 if it is off."""
    return int(module.is_tracing() and module.get_traceback_limit())


def _apply_tracing(module: ModuleType, frames: int) -> None:
    if frames != _read_tracing(module):
        module.stop()
        if frames:
            module.start(frames)


def _read_time_zone(module: ModuleType) -> tuple[object, ...]:
    return os.environ.get("TZ"), module.tzname, module.timezone, module.altzone


def _apply_time_zone(module: ModuleType, zone: Any) -> None:
    if zone[1:] != _read_time_zone(module)[1:] and hasattr(time, "tzset"):
        os.environ.pop("TZ", None)
        if zone[0] is not None:
            os.environ["TZ"] = zone[0]
        module.tzset()


def _read_limits(_: object) -> dict[int, tuple[int, int]]:
    if os.name != "posix":
        return {}
    resource = importlib.import_module("resource")
    numbers = (getattr(resource, f"RLIMIT_{name}") for name in _LIMITS)
    return {number: resource.getrlimit(number) for number in numbers}


def _put_limit(_: object, number: int, limits: tuple[int, int]) -> None:
    resource = importlib.import_module("resource")
    soft, hard = limits
    if number == resource.RLIMIT_NOFILE:  # The worker may have raised it for shared memory.
        ceiling = hard % 2**63  # "No limit" may be -1.
        soft = max(soft, min(resource.getrlimit(number)[0], ceiling))
    resource.setrlimit(number, (soft, hard))


def _read_locale(_: object) -> dict[str, str]:
    """Return each category's locale. The keys are names, as the numbers differ between systems."""
    locale = importlib.import_module("_locale")  # Built in. It rules `time.strftime` too.
    known = (name for name in _CATEGORIES if hasattr(locale, name))
    return {name: locale.setlocale(getattr(locale, name)) for name in known}


def _put_locale(_: object, category: str, name: str) -> None:
    locale = importlib.import_module("_locale")
    if hasattr(locale, category):
        locale.setlocale(getattr(locale, category), name)


def _decimal(context_of: Callable[[Any], object], *, flags: bool = False) -> Entries:
    """Make a setting of a decimal context's fields and traps, or else of its flags.

    The flags are a setting of their own, since ordinary arithmetic changes them.
    """
    part = "flags" if flags else "traps"

    def read(module: ModuleType) -> dict[str, Any]:
        context = context_of(module)
        fields = {} if flags else {name: getattr(context, name) for name in _DECIMAL}
        return fields | {kind.__name__: is_on for kind, is_on in getattr(context, part).items()}

    def put(module: ModuleType, name: str, value: object) -> None:
        if name in _DECIMAL:
            setattr(context_of(module), name, value)
        else:
            getattr(context_of(module), part)[getattr(module, name)] = value

    return Entries("decimal", read, put)


def _read_dialects(csv: ModuleType) -> dict[str, object]:
    dialects = {name: csv.get_dialect(name) for name in csv.list_dialects()}
    return {name: {f: getattr(dialect, f) for f in _DIALECT} for name, dialect in dialects.items()}


def _drop_dialect(csv: ModuleType, name: str) -> None:
    if name in csv.list_dialects():
        csv.unregister_dialect(name)


def _read_lazy_submodules(module: ModuleType) -> dict[str, None]:
    """Return the submodules that the notebook has imported lazily, and not yet used.

    After `lazy import xml.sax`, Python imports the submodule when `xml.sax` is first asked for.
    """
    waiting = getattr(module, "lazy_modules", ())  # From Python 3.15.
    return {name: None for name in list(record.imports) if "." in name and name in waiting}


SETTINGS: Table = {
    "lazy submodules": Entries(
        "sys", _read_lazy_submodules, lambda _m, name, _v: lazy_imports.declare(f"import {name}")
    ),
    "signal handlers": Entries(
        "_signal",
        _read_signals,
        lambda m, n, h: m.signal(n, h),
        lambda m, n: m.signal(n, m.SIG_DFL),
        starts_empty=True,
    ),
    "recursion limit": accessors("sys", "getrecursionlimit", "setrecursionlimit"),
    "integer digits": accessors("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "switch interval": Setting(
        "sys",
        lambda m: round(m.getswitchinterval() * 1e6),
        lambda m, microseconds: m.setswitchinterval((microseconds + 0.5) / 1e6),  # It rounds down.
    ),
    "dlopen flags": accessors("sys", "getdlopenflags", "setdlopenflags"),
    "writing of bytecode": attribute("sys", "dont_write_bytecode"),
    "folder for bytecode": attribute("sys", "pycache_prefix"),
    "garbage collection": Setting(
        "gc",
        lambda _: collector.is_enabled(),
        lambda m, is_on: m.enable() if is_on else m.disable(),
    ),
    "collector's thresholds": accessors("gc", "get_threshold", "set_threshold", spread=True),
    "collector's debug flags": accessors("gc", "get_debug", "set_debug"),
    "tracing of memory": Setting("_tracemalloc", _read_tracing, _apply_tracing),
    "threads' stack size": Setting(
        "_thread", lambda _: _stack_size(), lambda m, n: m.stack_size(n)
    ),
    "umask": Setting("os", lambda _: machine.umask(), _apply_umask),
    "DLL folders": Setting(
        "os", lambda _: surroundings.dll_folders(), lambda _, v: surroundings.keep_dll_folders(v)
    ),
    "resource limits": Entries("os", _read_limits, _put_limit),
    "time zone": Setting("time", _read_time_zone, _apply_time_zone),
    "locale": Entries("sys", _read_locale, _put_locale),
    "socket timeout": accessors("_socket", "getdefaulttimeout", "setdefaulttimeout"),
    "decimal context": _decimal(lambda m: m.getcontext()),
    "decimal flags": _decimal(lambda m: m.getcontext(), flags=True),
    "decimal default context": _decimal(lambda m: m.DefaultContext),
    "csv field limit": accessors("csv", "field_size_limit", "field_size_limit"),
    "csv dialects": Entries(
        "csv",
        _read_dialects,
        lambda m, name, parts: m.register_dialect(name, **parts),
        _drop_dialect,
    ),
    "copyreg reducers": _registry("copyreg", "dispatch_table", _is_users_reducer),
    "ForkingPickler reducers": _registry(
        "multiprocessing.reduction", "ForkingPickler._extra_reducers", _is_users_reducer
    ),
    "sqlite3 converters": _registry("sqlite3", "converters", _is_added_to_sqlite),
    "sqlite3 adapters": _registry("sqlite3", "adapters", _is_added_to_sqlite, _register_adapter),
}


def _add_reducers() -> None:
    from mpnb.serialize import reducers
    from mpnb.state.modules import addresses

    kinds = "builtins.builtin_function_or_method", reducers.REPLACED_CLASS
    reducers.extend(dict.fromkeys(kinds, addresses.reduce_replaced))


def patch() -> None:
    deferred.when_loaded("the copying of replaced built-ins", _add_reducers)
