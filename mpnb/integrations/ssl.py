"""Copies SSL contexts, which every HTTPS client holds, to workers.

OpenSSL cannot give back a context's certificates, keys or ciphers. So the calls that set them are
noted, and a worker repeats them. A context is refused if that might give a different one.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import weakref
from pickle import PicklingError, UnpicklingError
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb.base.patching import Stock, patcher
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.state.own_files import file_version

if TYPE_CHECKING:
    from ssl import SSLContext

    from mpnb.serialize.base_pickler import BasePickler


_READ_FILES = {  # The methods that read files, each with its parameters that are paths.
    "load_verify_locations": ("cafile", "capath"),
    "load_cert_chain": ("certfile", "keyfile"),
    "load_dh_params": ("dhfile",),
}
_CALLS = (
    *_READ_FILES, "set_default_verify_paths", "set_ciphers", "set_ciphersuites", "set_ecdh_curve",
    "set_groups", "set_client_sigalgs", "set_server_sigalgs", "_set_alpn_protocols",
    "set_psk_client_callback", "set_psk_server_callback",
)  # fmt: skip
# These are listed in an order in which each can be set.
_ATTRIBUTES = (
    "check_hostname", "verify_mode", "verify_flags", "minimum_version", "maximum_version",
    "options", "_host_flags", "post_handshake_auth", "num_tickets", "keylog_filename",
    "sni_callback",
)  # fmt: skip
_DEFAULT_PATHS = "SSL_CERT_FILE", "SSL_CERT_DIR"


class _Call(NamedTuple):
    """One call of a method that configures a context."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sources: dict[str, object]  # The version of each file, or the value of each variable, it read.

    def changed_source(self) -> str | None:
        """Return the name of a file or a variable that has changed since the call, if any."""
        read = os.environ.get if self.method == "set_default_verify_paths" else file_version
        return next((name for name, was in self.sources.items() if read(name) != was), None)


# The calls that each context has had. One that was made before mpnb was loaded has no entry.
_calls: weakref.WeakKeyDictionary[object, list[_Call]] = weakref.WeakKeyDictionary()


def _make(stock: Stock, *args: object, **kwargs: object) -> object:
    """Make a context, and start its list of calls."""
    context = stock(*args, **kwargs)
    with contextlib.suppress(TypeError):  # A subclass may have no hash.
        _calls[context] = []
    return context


def _note(method: str, stock: Stock, context: SSLContext, *args: Any, **kwargs: Any) -> object:
    """Call a context's method, and note the call, with its paths made absolute."""
    result = stock(context, *args, **kwargs)
    arguments = list(args)
    sources: dict[str, object] = {}
    for position, name in enumerate(_READ_FILES.get(method, ())):
        is_positional = position < len(args)
        path = args[position] if is_positional else kwargs.get(name)
        if path is None:
            continue
        full_path = os.path.abspath(os.fsdecode(path))
        if is_positional:
            arguments[position] = full_path
        else:
            kwargs[name] = full_path
        sources[full_path] = file_version(full_path)
    if method == "set_default_verify_paths":
        sources = {name: os.environ.get(name) for name in _DEFAULT_PATHS}
    with contextlib.suppress(KeyError, TypeError):
        call = _Call(method, tuple(arguments), kwargs, sources)
        # Only the last of equal calls is kept, since a client may make one for each connection.
        _calls[context] = [*(earlier for earlier in _calls[context] if earlier != call), call]
    return result


def _settings_of(context: SSLContext) -> dict[str, object]:
    stock = sys.modules["ssl"].SSLContext
    return {n: getattr(stock, n).__get__(context) for n in _ATTRIBUTES if hasattr(stock, n)}


def _reduce_context(pickler: BasePickler, context: SSLContext) -> Reduction:
    stock = sys.modules["ssl"].SSLContext
    if not pickler.downward:
        return NOT_IMPLEMENTED
    if (calls := _calls.get(context)) is None:
        raise PicklingError("it was made before mpnb was loaded, so its certificates are not known")
    for call in calls:
        if source := call.changed_source():
            raise PicklingError(f"it read {source}, which has changed since")
    state = calls, _settings_of(context), stock.get_ciphers(context), vars(context)
    protocol = stock.protocol.__get__(context)
    return _make_context, (type(context), protocol), state, None, None, _fill_context


def _make_context(kind: type, protocol: int) -> object:
    return importlib.import_module("ssl").SSLContext.__new__(kind, protocol)


def _fill_context(
    context: Any, state: tuple[list[_Call], dict[str, object], object, object]
) -> None:
    """Repeat the calls and set the attributes, then check that the result is the same."""
    calls, settings, ciphers, attributes = state
    stock = sys.modules["ssl"].SSLContext
    for call in calls:
        if source := call.changed_source():
            raise UnpicklingError(f"an SSL context read {source}, which has changed since")
        getattr(stock, call.method)(context, *call.args, **call.kwargs)
    for name, value in settings.items():
        if _settings_of(context)[name] != value:
            getattr(stock, name).__set__(context, value)
    vars(context).update(attributes)
    if (_settings_of(context), stock.get_ciphers(context)) != (settings, ciphers):
        raise UnpicklingError("an SSL context could not be given all of its settings")


REDUCERS = {"ssl.SSLContext": _reduce_context}


def _watch(ssl: ModuleType) -> None:
    stock_new = ssl.SSLContext.__new__
    new = functools.wraps(stock_new)(lambda *args, **kwargs: _make(stock_new, *args, **kwargs))
    patcher.set(ssl.SSLContext, "__new__", staticmethod(new))
    for method in _CALLS:
        if hasattr(ssl.SSLContext, method):
            patcher.wrap("ssl", f"SSLContext.{method}", functools.partial(_note, method))


def patch() -> None:
    patcher.when_imported("ssl", "the copying of SSL contexts", _watch)
