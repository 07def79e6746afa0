"""Opens and joins the store in which ranks meet, and makes the variables that name it.

The store is torch's own, on a socket that mpnb binds. Kernels, agents and ranks all use this.
"""

from __future__ import annotations

import functools
import ipaddress
import os
import socket
import sys
from datetime import timedelta
from types import ModuleType
from typing import Any, NamedTuple

import psutil

from mpnb.base.patching import patcher

LOOPBACK = "127.0.0.1"
_HAS_LIBUV = sys.platform != "win32"
_MAKERS_OF_STORES = (
    "torch.distributed.rendezvous",
    "torch.distributed.elastic.rendezvous.static_tcp_rendezvous",
    "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend",
)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def open_store(address: str, port: int = 0) -> Any:
    """Host a store, which listens only on loopback if `address` is a loopback address.

    Left to bind for itself, torch listens on every interface, whatever address it is given.
    """
    import torch
    from torch.distributed import TCPStore

    if is_loopback(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family)
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", port))
    return TCPStore(
        address if is_loopback(address) else LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,  # A rendezvous in this process that asks for the port then shares it.
        master_listen_fd=listener.detach(),
        use_libuv=_HAS_LIBUV and torch.__version__ >= "2.8",  # Before, it could not take a socket.
    )


def join_store(address: str, port: int, seconds: float) -> object:
    from torch.distributed import TCPStore

    return TCPStore(address, port, timeout=timedelta(seconds=seconds), use_libuv=_HAS_LIBUV)


def allow_joining() -> None:
    """Make torch join a launcher's store without libuv, on Windows.

    torch's Windows builds lack libuv, yet ask for it when they join one.
    """

    def without_libuv(module: ModuleType) -> None:
        if not isinstance(module.TCPStore, functools.partial):
            patcher.set(module, "TCPStore", functools.partial(module.TCPStore, use_libuv=False))

    for name in () if _HAS_LIBUV else _MAKERS_OF_STORES:
        patcher.when_imported(name, "joining a store on Windows", without_libuv)


def _loopback_interface() -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == LOOPBACK for entry in addresses):
            return name
    return None


class World(NamedTuple):
    """One attempt at a launch, as one machine sees it."""

    address: str
    port: int
    run_id: str
    ranks: list[int]  # Those on this machine.
    size: int
    node: int = 0
    nodes: int = 1
    restarts: int = 0
    max_restarts: int = 0

    def variables(self, local_rank: int) -> dict[str, str]:
        """Return the environment variables that `torchrun` would set for one rank."""
        rank = self.ranks[local_rank]
        fixed = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": self.node,
            "ROLE_RANK": rank,
            "ROLE_NAME": "default",
            "WORLD_SIZE": self.size,
            "LOCAL_WORLD_SIZE": len(self.ranks),
            "GROUP_WORLD_SIZE": self.nodes,
            "ROLE_WORLD_SIZE": self.size,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_RESTART_COUNT": self.restarts,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        # The backends open ports of their own, by default where the machine's name points.
        if is_loopback(self.address) and (interface := _loopback_interface()):
            defaults |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], interface)
        chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
        return chosen | {name: str(value) for name, value in fixed.items()}
