"""Keeps a worker's exit handlers away from what belongs to the kernel.

A module may note the folder that it has made, or the rows that it has yet to write, and see to them
at exit. Those notes follow to workers like any other change, but a handler that acted on them there
would remove the kernel's folder, or write its rows again. So they are taken back first. A name that
the package's own code never writes is a setting, and stays.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from mpnb.base import log
from mpnb.state.modules import baseline, exclusions, import_hook, policy, updates
from mpnb.state.modules.changes import UNKNOWN, Change
from mpnb.state.modules.exclusions import package_of

_FINALIZERS: Any = exclusions.FINALIZERS
_with_handlers: set[str] = set()  # The packages during whose imports one was registered.


@contextlib.contextmanager
def noting_handlers(stage: import_hook.Stage) -> Iterator[None]:
    """Wrap a worker's import, and note its packages if it registers an exit handler."""
    handlers, finalizers = atexit._ncallbacks(), len(_FINALIZERS)
    yield
    if atexit._ncallbacks() > handlers or len(_FINALIZERS) > finalizers:
        _with_handlers.update(set(map(package_of, stage.loaded)) - sys.stdlib_module_names)


def _without_the_kernels(given: updates.Given) -> list[object]:
    """Return a list's elements, less those that the kernel added."""
    imported: Any = given.as_imported(None)
    added = collections.Counter(map(id, given.slots[None]))
    added.subtract(map(id, imported))
    kept = []
    for element in given.accessor.read(given.owner):
        added[id(element)] -= 1
        if added[id(element)] < 0:
            kept.append(element)
    return kept


def _take_back(package: baseline.Package, given: updates.Given) -> None:
    def is_a_note(key: object) -> bool:
        change = Change(given.owner, given.accessor, key, UNKNOWN, UNKNOWN)
        return not policy.is_never_written(package, change)

    if isinstance(given.expected, list):
        if given.slots and is_a_note(None):
            given.write({None: _without_the_kernels(given)})
        return
    keys = filter(is_a_note, given.slots.keys() - given.own_keys())
    given.write({key: given.as_imported(key) for key in keys})


def take_back_notes() -> None:
    """Undo the kernel's notes in the packages that have exit handlers, which are about to run."""
    packages = [p for p in list(baseline.packages.values()) if p.name in _with_handlers]
    concerned = {package for package in packages if not package.is_native}
    if any(package.is_own for package in packages):  # Its handler may see to another's notes.
        concerned.update(baseline.own_packages())
    for given in updates.all_given() if concerned else ():
        if (package := baseline.package_holding(given.owner)) and package in concerned:
            with log.ignoring(Exception, doing=f"taking back the changes to {package.name}"):
                _take_back(package, given)
