"""Gets each region of large data to the machines that need it, with one upload from the kernel.

The first machine to need a region is sent it. A later one links to that file if it is on the same
host, and otherwise copies it from a machine that has it. A region is removed from them all when the
kernel has no more use for it. Any thread may call `ship`, which blocks until the region is there.
"""

from __future__ import annotations

import collections
import random
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from mpnb.base import log
from mpnb.base.errors import message, size_text
from mpnb.clusters.in_kernel.machine import Machine, MachineLost
from mpnb.clusters.protocol import DropRegion
from mpnb.serialize.regions import Region

_PART = 8 << 20  # Bytes in one call. Each part passes through the memory of Dask's scheduler.


@dataclass
class _Copies:
    """The machines that have one region."""

    holders: list[Machine] = field(default_factory=list)
    uploading: threading.Lock = field(default_factory=threading.Lock)
    # Held while a host fetches it, so that the other machines there wait and then link.
    fetching: dict[str, threading.Lock] = field(
        default_factory=lambda: collections.defaultdict(threading.Lock)
    )

    def living(self) -> list[Machine]:
        return [machine for machine in self.holders if not machine.is_lost]


class Shipper:
    """Knows which of one cluster's machines have each region."""

    def __init__(self, on_unfit: Callable[[Machine, Exception], object]) -> None:
        """`on_unfit` is told of a machine that cannot store a region, which is then given up."""
        self._on_unfit = on_unfit
        self._copies: dict[str, _Copies] = {}
        self._random = random.Random()  # The global generator is the user's.

    def ship(self, region: Region, machine: Machine) -> None:
        if (copies := self._copies.get(region.key)) and machine in copies.holders:
            return
        data = region.read()  # An error in this is the kernel's, and not the machine's.
        try:
            self._ship(region, data, machine)
        except MachineLost:
            raise
        except OSError as error:
            size, folder = size_text(region.size), machine.description.folder
            headline = f"{machine.title} cannot store {size} in {folder}: {error.strerror}."
            fix = "start Dask's workers with TMPDIR set to a folder that has room"
            self._on_unfit(machine, OSError(message(headline, to_fix_it=fix)))
            machine.lose()
            raise MachineLost from None

    def _ship(self, region: Region, data: memoryview, machine: Machine) -> None:
        new = _Copies()
        copies = self._copies.setdefault(region.key, new)
        if copies is new:
            weakref.finalize(region.file, _drop, self._copies, region.key).atexit = False
        with copies.fetching[machine.host]:
            if machine in copies.holders:
                return
            with copies.uploading:
                if not (holders := copies.living()):
                    _upload(region, data, machine)
                    copies.holders.append(machine)
                    return
            if not (_link(region, machine, holders) or self._copy(region, machine, holders)):
                _upload(region, data, machine)
            copies.holders.append(machine)

    def _copy(self, region: Region, machine: Machine, holders: list[Machine]) -> bool:
        peer = self._random.choice(holders)
        with log.ignoring(Exception, doing=f"copying data from {peer.address}"):
            for offset in range(0, region.size, _PART):
                part = region.key, offset, _PART
                machine.call("copy_region", *part, peer.address, peer.actor_key, needs=peer)
            machine.call("finish_copy", region.key)
            return True
        return False

    def clear(self) -> None:
        self._copies.clear()


def _upload(region: Region, data: memoryview, machine: Machine) -> None:
    for offset in range(0, region.size, _PART):
        machine.call("write_region", region.key, offset, data[offset : offset + _PART])


def _link(region: Region, machine: Machine, holders: list[Machine]) -> bool:
    for peer in holders:
        if peer.host == machine.host:  # Containers may have one name, and yet no folder in common.
            with log.ignoring(OSError, doing=f"linking to the data of {peer.address}"):
                machine.call("link_region", region.key, peer.description.folder)
                return True
    return False


def _drop(table: dict[str, _Copies], key: str) -> None:
    if copies := table.pop(key, None):
        for machine in copies.holders:
            machine.post(DropRegion(key))
