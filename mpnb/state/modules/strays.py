"""Finds the modules that came, went or ran again without an import, and takes their baselines.

A *stray* is in `sys.modules`, though `import_hook` saw no import put it there.
"""

from __future__ import annotations

import itertools
import sys
from types import ModuleType

from mpnb.base import journal
from mpnb.base.errors import one_line
from mpnb.state.modules import baseline, exclusions, walk
from mpnb.state.modules.accessors import module_dict
from mpnb.state.modules.baseline import Package
from mpnb.state.modules.exclusions import package_of

seen: set[str] = set()  # Names in `sys.modules`, of strays or not.
unwatched: set[str] = set()  # The strays that have no baseline.


def unseen() -> set[str]:
    """Return the modules that have not been seen, but for those still being imported."""

    def is_whole(name: str) -> bool:
        module = sys.modules.get(name)
        spec = module_dict(module).get("__spec__") if issubclass(type(module), ModuleType) else None
        return not getattr(spec, "_initializing", False)

    # This loop over all of `sys.modules` runs at every outermost stage, so it is kept in C.
    new = list(itertools.filterfalse(seen.__contains__, sys.modules))
    return set(filter(is_whole, new))


def note() -> None:
    """Take each module that has not been seen for a stray."""
    new = unseen()
    seen.update(new)
    unwatched.update(new)


def catch_up() -> None:
    """Take in the modules that came, went or ran again without an import statement."""
    with baseline.lock:
        note()
        for package in baseline.own_packages():
            if names := _replaced(package):
                baseline.remove(package, names)
                walk.add(names)
        if late := [name for name in unwatched if _is_unwatched(name)]:
            _add_each_that_can_be(late)
            for package in baseline.own_packages():
                package.late |= package.modules.keys() & late
        unwatched.intersection_update([name for name in unwatched if _is_unwatched(name)])


def _add_each_that_can_be(names: list[str]) -> None:
    """Take the baseline of these modules. One that cannot be read must not stop workers."""
    try:
        walk.add(names)
    except Exception as error:
        if len(names) == 1:
            warn_of_unread(names[0], error)
            unwatched.discard(names[0])
            return
        for name in names:
            _add_each_that_can_be([name])


def _replaced(package: Package) -> set[str]:
    """Return the package's modules that have been removed, replaced or given another spec."""
    return {
        name
        for name, (module, spec) in package.modules.items()
        if sys.modules.get(name) is not module or module_dict(module).get("__spec__") is not spec
    }


def _is_unwatched(name: str) -> bool:
    module = sys.modules.get(name)
    if module is None or package_of(name) in exclusions.KERNEL_PACKAGES:
        return False
    is_cell = issubclass(type(module), ModuleType) and "__notebook_names__" in module_dict(module)
    return not (is_cell or baseline.is_placed(id(module)))


def forget_removed() -> None:
    """Forget the modules that have been taken out of `sys.modules`."""
    seen.intersection_update(sys.modules)


def warn_of_unread(module: str, error: Exception) -> None:
    why = f"it could not be read as it was imported ({one_line(error)})."
    journal.finding(
        "state_not_sent",
        f"Workers may not get changes to {module}: {why}",
        "make them in a cell that starts with %%spawn_safe --setup",
    )
