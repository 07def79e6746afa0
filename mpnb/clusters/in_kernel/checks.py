"""Checks that a cluster's machines can run the notebook's work, and says what to do if not."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from mpnb.base import journal
from mpnb.base.errors import message
from mpnb.clusters import packages
from mpnb.namespace import identity, ownership
from mpnb.state import imports, own_files
from mpnb.state.sender import GlobalsSender

if TYPE_CHECKING:
    from distributed import Client

    from mpnb.clusters.in_kernel.machine import Machine

# This is text for `eval`, since a function could not be sent to another version of Python, nor
# imported where mpnb is lacking. Two builds of mpnb may have one version, so its code is compared.
_PROBE = """(lambda sys, spec, zlib, pathlib: (
    __import__("platform").node(),
    "%s %d.%d" % (sys.implementation.name, *sys.version_info[:2]),
    spec and spec.origin and __import__("mpnb").__version__,
    spec and spec.origin and sum(
        zlib.crc32(file.read_bytes().replace(b"\\r", b""))
        for file in pathlib.Path(spec.origin).parent.rglob("*.py")
    ),
))(
    __import__("sys"),
    __import__("importlib.util").util.find_spec("mpnb"),
    __import__("zlib"),
    __import__("pathlib"),
)"""


class _Installation(NamedTuple):
    host: str
    python: str
    mpnb: str | None
    checksum: int | None


def _mismatch(address: str, theirs: _Installation, ours: _Installation) -> str | None:
    name = f"The machine {theirs.host} ({address})"
    install = f"install the notebook's mpnb there, as with: pip install mpnb=={ours.mpnb}"
    if theirs.python != ours.python:
        headline = f"{name} has Python {theirs.python}, and the notebook has {ours.python}."
        fix = f"start Dask's workers from an environment that has {ours.python}"
        return message(headline, to_fix_it=fix).replace("cpython ", "")
    if not theirs.mpnb:
        return message(f"{name} does not have mpnb.", to_fix_it=install)
    if (theirs.mpnb, theirs.checksum) != (ours.mpnb, ours.checksum):
        other = "another build of " if theirs.mpnb == ours.mpnb else ""
        headline = f"{name} has {other}mpnb {theirs.mpnb}, and the notebook has {ours.mpnb}."
        return message(headline, to_fix_it=f"{install},\nand restart Dask's workers")
    return None


def check_installations(client: Client, addresses: list[str]) -> None:
    """Raise `RuntimeError` if one of these machines has another Python or mpnb than the kernel."""
    if not addresses:  # Dask would take that for all of them.
        return
    found = client.run(eval, _PROBE, {}, workers=addresses, on_error="ignore")
    ours = _Installation(*eval(_PROBE, {}))
    problems = (_mismatch(address, _Installation(*each), ours) for address, each in found.items())
    if wrong := list(filter(None, problems)):
        more = f"\n{len(wrong) - 1} more of the machines differ too." if len(wrong) > 1 else ""
        raise RuntimeError(wrong[0] + more)


def _imported_with(package: str) -> set[str]:
    """Return the packages that the top module of one of the user's surely imports."""
    if own_files.mentions(package, b"ImportError") or own_files.mentions(package, b"NotFoundError"):
        return set()
    names = set()
    for value in list(identity.module_dict(sys.modules[package]).values()):
        if type(value) is ModuleType:
            names.add(value.__name__)
        elif identity.is_definition(value) and identity.is_importable(value):
            names.add(value.__module__)
    return {name.partition(".")[0] for name in names} & own_files.imported_by(package)


def needed_packages(sender: GlobalsSender) -> set[str]:
    """Return the installed packages that the work needs. What the kernel lacks is not counted."""
    names = sender.needed_packages()
    own = {name for name in names if name in sys.modules and ownership.is_users(name)}
    names = names.union(*map(_imported_with, own)) - sys.stdlib_module_names
    return {name for name in names if imports.is_installed(name)}


@functools.cache
def _distributions() -> dict[str, list[str]]:
    """Map each top-level module to the distributions that it is from. This may take a second."""
    return dict(importlib.metadata.packages_distributions())


def check_packages(machines: Iterable[Machine], needed: set[str]) -> None:
    """Raise `ModuleNotFoundError` if one of these machines lacks one of these packages."""
    for machine in machines:
        if lacking := sorted(machine.missing(needed)):
            names = [_distributions().get(name, [name])[0] for name in lacking]
            headline = f"{machine.title} lacks {', '.join(lacking)}, which this work needs."
            fix = f"on the cluster's machines, run: pip install {' '.join(names)}"
            raise ModuleNotFoundError(message(headline, to_fix_it=fix), name=lacking[0])


def warn_of_versions(machines: Iterable[Machine], needed: set[str]) -> None:
    """Record one finding for all the packages in use of which a machine has another version."""
    ours = packages.versions()
    differing = {
        name: (machine, version)
        for machine in machines
        for name, version in machine.versions.items()
        if ours.get(name, version) != version
    }
    if not differing:
        return
    modules = needed | {name.partition(".")[0] for name in imports.libraries()}
    in_use = {packages.normal_name(d) for name in modules for d in _distributions().get(name, ())}
    if names := sorted(differing.keys() & {"python", *in_use}):
        parts = (
            f"{name} is {differing[name][1]} on {differing[name][0].host} and {ours[name]} here"
            for name in names
        )
        journal.finding(
            "versions_differ",
            f"The cluster may give other results than this machine would: {'; '.join(parts)}.",
            "install the same versions on both sides",
            about=tuple((name, differing[name][1]) for name in names),
        )
