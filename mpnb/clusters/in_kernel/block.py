"""Defines `mpnb.cluster`. Dask is imported only when its block is entered."""

from __future__ import annotations

import threading
from types import TracebackType
from typing import TYPE_CHECKING

from mpnb.base.errors import message
from mpnb.base.patching import patcher
from mpnb.pools.in_kernel import placement

if TYPE_CHECKING:
    from distributed import Client

    from mpnb.clusters.in_kernel.membership import OpenCluster

_LOCAL_CLUSTER = (
    "make a cluster on this machine:\nfrom distributed import Client\nclient = Client()"
)


def _client_for(given: object) -> tuple[Client, bool]:
    """Return the client to use, and whether it was made here and so must be closed."""
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        fix = f"pip install 'mpnb[cluster]', and then {_LOCAL_CLUSTER}"
        text = message("mpnb.cluster needs Dask's `distributed`.", to_fix_it=fix)
        raise ModuleNotFoundError(text, name=error.name) from None
    if isinstance(given, str) or hasattr(given, "scheduler_address"):
        return Client(given, set_as_default=False), True
    try:
        client = Client.current() if given is None else given
    except ValueError:
        fix = f"pass a client or a scheduler's address, or first {_LOCAL_CLUSTER}"
        raise RuntimeError(message("mpnb.cluster has no Dask client.", to_fix_it=fix)) from None
    if not isinstance(client, Client):
        kind = type(given).__name__
        raise TypeError(f"mpnb.cluster takes a Dask client or a scheduler's address, not a {kind}.")
    if client.asynchronous:
        raise TypeError("mpnb.cluster cannot use an asynchronous client. Pass its address instead.")
    if client.status != "running":
        raise RuntimeError(f"mpnb.cluster cannot use this Dask client, which is {client.status}.")
    return client, False


class cluster:
    """A `with` block whose pools, executors and joblib calls run on a Dask cluster.

    `client` is a `distributed.Client`, a scheduler's address, or None for the current client. At
    its end the block waits for work that is still running, and then leaves nothing on the cluster.
    """

    def __init__(self, client: object = None) -> None:
        self._given = client
        self._open: list[tuple[OpenCluster, int]] = []

    def __enter__(self) -> None:
        __tracebackhide__ = True
        if not patcher.names():
            raise RuntimeError("mpnb.cluster needs %load_ext mpnb, or mpnb.enable(), before it.")
        client, is_own = _client_for(self._given)
        from mpnb.clusters.in_kernel.membership import OpenCluster

        opened = OpenCluster(client, closes_client=is_own)
        try:
            opened.open()
        except BaseException:
            opened.close(wait=False)
            raise
        self._open.append((opened, threading.get_ident()))
        placement.blocks.append(self._open[-1])

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        __tracebackhide__ = True
        entry = self._open.pop()
        if entry in placement.blocks:  # A forked child has forgotten it.
            placement.blocks.remove(entry)
            entry[0].close(wait=error is None)

    def __repr__(self) -> str:
        return "mpnb.cluster(...), which takes effect in a `with` statement"
