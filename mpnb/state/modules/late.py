"""Marks the modules that may have been changed before their baseline was taken."""

from __future__ import annotations

import sys
from types import ModuleType

from mpnb.base.host import host
from mpnb.namespace import serials
from mpnb.namespace.cells import record
from mpnb.state.modules import baseline
from mpnb.state.modules.accessors import module_dict
from mpnb.state.modules.baseline import Package
from mpnb.state.modules.exclusions import describes_process, home_of, package_of


def note_early_use() -> None:
    """Mark as late the packages that code could have changed before mpnb was loaded.

    Those are the ones that the cells import, and that the notebook or the user's modules hold. Any
    other, outside the standard library, may have been used through them: see `note_use`.
    """
    values = [host.main_namespace[name] for name in serials.user_names()]
    for package in baseline.own_packages():
        for module, _ in package.modules.values():
            values += module, *module_dict(module).values()
    used = set(map(package_of, record.imports)) if values else set()
    for value in values:
        used.add(package_of(baseline.module_of(value)))
        if not issubclass(type(value), ModuleType):
            used.add(home_of(value))
    if not used:
        return
    for name, package in baseline.packages.items():
        modules = {module for module in package.modules if not describes_process(module)}
        if name in used:
            top_module = {name} & package.modules.keys()
            package.late |= (modules | top_module) - package.compared
        elif name not in sys.stdlib_module_names:
            package.maybe_late = modules


def note_use(package: Package) -> None:
    """Mark as late the modules in `maybe_late` that have changed since their baseline.

    A module that is in use now may have been in use before its baseline, through another.
    """
    if package.maybe_late:
        changed = {baseline.module_of(owner) for owner, _ in baseline.touched(package)}
        changed &= package.maybe_late
        package.late |= changed
        package.maybe_late -= changed
        package.compared -= changed
