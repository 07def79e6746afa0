"""Find the reducer for an object that plain pickle refuses or gets wrong.

The table is keyed by the name of a class, so that no library is imported for its sake. `copyreg`
takes priority over it. A reducer may return `NotImplemented` to leave the object to pickle.
"""

from __future__ import annotations

import contextvars
import copyreg
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable
from pickle import PicklingError
from types import MethodType
from typing import TYPE_CHECKING, Any

from mpnb.base import deferred
from mpnb.namespace import identity
from mpnb.serialize import (
    arrays,
    definitions,
    files,
    generators,
    instances,
    ipc,
    lazy_imports,
    paths,
    semaphores,
    sqlite,
)
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction

if TYPE_CHECKING:
    import functools
    from collections.abc import Mapping
    from concurrent.futures import ThreadPoolExecutor


Reducer = Callable[[BasePickler, Any], Reduction]


def _method(_pickler: BasePickler, method: MethodType) -> Reduction:
    owner, name = method.__self__, getattr(method.__func__, "__name__", "")
    if type(owner).__name__ == "OutStream":  # In a worker, the stream is of another class.
        return getattr, (owner, name)
    # A library's own method goes by name. In a cycle, a cell's class may not be whole yet.
    cls = owner if isinstance(owner, type) else type(owner)
    found = getattr(cls, name, None)
    if getattr(found, "__func__", found) is method.__func__ and identity.is_importable(cls):
        return _bind_by_name, (cls, name, owner)
    return _bind, (method.__func__, owner)


def _bind_by_name(cls: type, name: str, owner: object) -> object:
    found = getattr(cls, name)
    return MethodType(getattr(found, "__func__", found), owner)


def _bind(function: Callable[..., object], owner: object) -> object:
    return MethodType(function, owner)


def _in_class(cls: type, name: str) -> object:
    return vars(cls)[name]


def _thread_local(_pickler: BasePickler, local: object) -> Reduction:
    return _make_thread_local, (type(local),), dict(vars(local))


def _make_thread_local(cls: type[threading.local]) -> object:
    return cls.__new__(cls)


def _new_lock() -> object:
    return threading.Lock()


def _thread_pool(_pickler: BasePickler, pool: ThreadPoolExecutor) -> Reduction:
    setup = getattr(pool, "_initializer", None), getattr(pool, "_initargs", ())
    return type(pool), (pool._max_workers, pool._thread_name_prefix, *setup)


def _weak_reference(_pickler: BasePickler, reference: object) -> Any:
    if type(reference) is not weakref.ref:
        return NotImplemented
    return _make_weak_reference, (reference(),)


def _make_weak_reference(target: object) -> object:
    """Make a weak reference to `target`, or a dead one if that is None."""
    return weakref.ref(set() if target is None else target)


def _weak_proxy(_pickler: BasePickler, proxy: Any) -> Reduction:
    return weakref.proxy, (proxy.__repr__.__self__,)


def _weak_mapping(_pickler: BasePickler, mapping: Mapping[object, object]) -> Reduction:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _context_variable(_pickler: BasePickler, variable: contextvars.ContextVar[object]) -> Reduction:
    """Reduce a context variable to its default and its value, each a list of one item or none."""

    def value_in(context: contextvars.Context) -> list[object]:
        try:
            return [context.run(variable.get)]
        except LookupError:
            return []

    default, current = value_in(contextvars.Context()), value_in(contextvars.copy_context())
    return _make_context_variable, (variable.name, default, current)


def _make_context_variable(name: str, default: list[object], current: list[object]) -> object:
    options = {"default": default[0]} if default else {}
    variable: contextvars.ContextVar[object] = contextvars.ContextVar(name, **options)
    for value in current:
        variable.set(value)
    return variable


def _counter(_pickler: BasePickler, counter: object) -> Any:
    if sys.version_info < (3, 12):
        return NotImplemented
    numbers = re.findall(r"[^(, )]+", repr(counter))[1:]  # Python 3.14 no longer pickles it.
    return itertools.count, tuple(int(n) if n.lstrip("-").isdigit() else float(n) for n in numbers)


def _type_name(*parts: str) -> Reducer:
    """Make a reducer for typing's named objects, which pickle would look for in `__main__`."""

    def reduce(_pickler: BasePickler, value: Any) -> Reduction:
        if value.__module__ != "__main__":
            return NOT_IMPLEMENTED
        return type(value), (value.__name__, *(getattr(value, part) for part in parts))

    return reduce


def _sentinel(pickler: BasePickler, marker: Any) -> Reduction:
    """Reduce a sentinel that is not in an importable module.

    Pickle looks a sentinel up by its name. So a global one is made anew, and one in a message is
    left to pickle, with a note that the receiver needs that global.
    """
    if identity.is_importable_module(marker.__module__):
        return NOT_IMPLEMENTED
    if not pickler.is_state:
        pickler.reads.names.add(marker.__name__.partition(".")[0])
        return NOT_IMPLEMENTED
    return _make_sentinel, (type(marker), marker.__name__, repr(marker), marker.__module__)


def _make_sentinel(kind: type, name: str, text: str, module: str) -> object:
    marker = kind(name, repr=text)
    marker.__module__ = module
    return marker


def _cached_property(_pickler: BasePickler, cached: functools.cached_property[object]) -> Reduction:
    return type(cached), (cached.func,), {"attrname": cached.attrname}


def _property(_pickler: BasePickler, descriptor: property) -> Reduction:
    parts = descriptor.fget, descriptor.fset, descriptor.fdel, descriptor.__doc__
    return _make_property, (type(descriptor), parts), getattr(descriptor, "__dict__", None)


def _make_property(cls: type[property], parts: tuple[Any, ...]) -> property:
    descriptor = property.__new__(cls)
    property.__init__(descriptor, *parts)
    return descriptor


def whole_dictionary(pickler: BasePickler, value: object) -> Any:
    """Reduce an instance to its whole `__dict__`.

    This ignores a `__getstate__` that refuses, or that leaves out what a forked child would have.
    """
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return new, (type(value),), dict(vars(value)), None, None, _fill_dictionary


def _fill_dictionary(value: object, state: dict[str, object]) -> None:
    vars(value).update(state)


def _codec_stream(pickler: BasePickler, stream: object) -> Any:
    if any(base.__module__ == "_multibytecodec" for base in type(stream).__mro__):
        raise PicklingError("its codec keeps its state in C; use the built-in open()")
    return whole_dictionary(pickler, stream)


def _global_generator(module: str, name: str) -> Reducer:
    """Make a reducer that turns a module's global random generator into the receiver's own.

    That generator is what `random.random` or `numpy.random.rand` is bound to.
    """

    def reduce(_pickler: BasePickler, generator: object) -> Reduction:
        is_global = generator is getattr(sys.modules.get(module), name, None)
        return (getattr, (sys.modules[module], name)) if is_global else NotImplemented

    return reduce


def _refuse(reason: str) -> Reducer:
    def refuse(_pickler: BasePickler, _value: object) -> Reduction:
        raise PicklingError(reason)

    return refuse


REPLACED_CLASS = "a class that its module no longer has"  # A key that `integrations` fills.
REDUCERS: dict[str, Reducer] = {
    REPLACED_CLASS: lambda _pickler, _cls: NotImplemented,
    "builtins.module": definitions.reduce_module,
    "builtins.code": definitions.reduce_code,
    "builtins.cell": definitions.reduce_cell,
    "builtins.generator": generators.reduce_generator,
    "builtins.method": _method,
    "builtins.classmethod_descriptor": lambda _, m: (_in_class, (m.__objclass__, m.__name__)),
    "builtins.lazy_import": lazy_imports.reduce_lazy_import,
    "builtins.sentinel": _sentinel,
    "builtins.property": _property,
    "builtins.memoryview": arrays.reduce_memoryview,
    "builtins.BaseException": instances.reduce_exception,
    "enum.Enum": instances.reduce_enum_member,
    "functools.partial": lambda _, partial: partial.__reduce__(),  # With its attributes.
    "functools.cached_property": _cached_property,
    "typing.NewType": _type_name("__supertype__"),
    "typing.TypeAliasType": _type_name("__value__"),
    "typing.ForwardRef": lambda _, name: (type(name), (name.__forward_arg__,)),
    "_struct.Struct": lambda _, layout: (type(layout), (layout.format,)),
    "random.Random": _global_generator("random", "_inst"),
    "numpy.random.mtrand.RandomState": _global_generator("numpy.random.mtrand", "_rand"),
    "itertools.count": _counter,
    "_contextvars.ContextVar": _context_variable,
    "weakref.ReferenceType": _weak_reference,
    "weakref.ProxyType": _weak_proxy,
    "weakref.CallableProxyType": _weak_proxy,
    "weakref.WeakKeyDictionary": _weak_mapping,
    "weakref.WeakValueDictionary": _weak_mapping,
    # Threads do not cross, so no one holds their locks on the other side.
    "_thread.lock": lambda _, lock: (_new_lock, ()),
    "_thread.RLock": lambda _, lock: (threading.RLock, ()),
    "_thread._local": _thread_local,
    "threading.Thread": _refuse("a thread runs in one process only"),
    "concurrent.futures.thread.ThreadPoolExecutor": _thread_pool,
    "concurrent.futures.process.ProcessPoolExecutor": _refuse("only its own process can use it"),
    "IPython.core.interactiveshell.InteractiveShell": _refuse("only the kernel has a shell"),
    "ipywidgets.widgets.widget.Widget": _refuse(paths.WIDGET),
    "mpnb.system.posix_handle.Handle": _refuse("only its own process can use it"),
    "mpnb.system.windows.Handle": _refuse("only its own process can use it"),
    "_io._IOBase": files.reduce_stream,
    "codecs.StreamReader": _codec_stream,
    "codecs.StreamWriter": _codec_stream,
    "codecs.StreamReaderWriter": _codec_stream,
    "codecs.StreamRecoder": _codec_stream,
    "ctypes.CDLL": files.reduce_library,
    "logging.Handler": files.reduce_log_handler,
    "sqlite3.Connection": sqlite.reduce_connection,
    "sqlite3.Cursor": sqlite.reduce_cursor,
    "numpy.lib.npyio.NpzFile": files.reduce_npz,
    "numpy.lib._npyio_impl.NpzFile": files.reduce_npz,
    "numpy.ndarray": arrays.reduce_array,
    "socket.socket": ipc.reduce_socket,
    "multiprocessing.connection._ConnectionBase": ipc.reduce_connection,
    "multiprocessing.synchronize.SemLock": semaphores.reduce_lock,
    "_multiprocessing.SemLock": semaphores.reduce_semaphore,
}

_SHARED_MODULES = ("synchronize", "queues", "connection", "managers", "heap", "shared_memory")
_MACHINERY = ("_thread", "threading", "concurrent", "IPython", "ipykernel", "mpnb", "socket")
_HANDLE_REDUCER_MODULES = (files.__name__, sqlite.__name__, "mpnb.integrations.")
# The answers of `for_type`, by the type's id. `extend` clears them.
_PER_TYPE: dict[int, tuple[Reducer | None, bool, bool, object]] = {}


def _names(kind: type) -> list[str]:
    """List the keys under which a type's reducer may be in the table, nearest class first."""
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return [name.replace("multiprocess.", "multiprocessing.", 1) for name in names]


def is_opaque(kind: type) -> bool:
    """Whether a type's instances are handles or machinery, and not data to look into or compare."""
    own, shared, _, _ = for_type(kind)
    if own is None or shared:
        return shared
    return own.__module__.startswith(_HANDLE_REDUCER_MODULES) or kind.__module__.startswith(
        _MACHINERY
    )


def for_type(kind: type) -> tuple[Reducer | None, bool, bool, object]:
    """Return four things about a type, which are cached for as long as it lives.

    - Its reducer, or None.
    - Whether its instances are shared between processes.
    - Whether pickling one runs Python code.
    - The weak reference that drops this entry from the cache, which callers ignore.
    """
    key = id(kind)
    if (found := _PER_TYPE.get(key)) is None:
        deferred.load()  # It adds the libraries' reducers.
        names = _names(kind)
        shared_prefixes = tuple(f"multiprocessing.{module}." for module in _SHARED_MODULES)
        if "enum.Enum" in names:  # Whatever else it derives from.
            names = ["enum.Enum"]
        listed = next((REDUCERS[name] for name in names if name in REDUCERS), None)
        reducer = listed or instances.reducer_for(kind)
        is_shared = any(name.startswith(shared_prefixes) for name in names)
        runs_code = instances.pickles_itself(kind)
        watch = weakref.ref(kind, lambda _, table=_PER_TYPE: table.pop(key, None))  # type: ignore[misc]
        found = _PER_TYPE[key] = reducer, is_shared, runs_code, watch
    return found


def extend(more: dict[str, Reducer]) -> None:
    """Add a library's reducers to the table."""
    REDUCERS.update(more)
    _PER_TYPE.clear()
