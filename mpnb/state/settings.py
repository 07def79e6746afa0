"""Copies settings of the whole process, which a forked child would have inherited.

Each is read in the kernel, and applied in the worker once its module has been imported there. The
entries of `SETTINGS` come from `mpnb.integrations`. A setting's value must pickle to the same bytes
while the setting stays the same, and unpickling it must import nothing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import warnings
from collections.abc import Callable, Container, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.base.errors import one_line
from mpnb.base.options import options
from mpnb.base.patching import Action, is_lazy, patcher
from mpnb.state import surroundings


class Setting(NamedTuple):
    """One setting: `read(module)` gives its value, and `apply(module, value)` sets it."""

    module: str
    read: Callable[[Any], Any]
    apply: Callable[[Any, Any], object]


class Entries(NamedTuple):
    """Many settings in a dict.

    Only those that the notebook changes are applied again, so that a worker keeps the others as its
    initializer left them.
    """

    module: str
    read: Callable[[Any], dict[Any, Any]]
    put: Callable[[Any, Any, Any], object]
    drop: Callable[[Any, Any], object] | None = None  # For a key that is no longer there.
    # Whether a new worker is taken to have no entries. It is then given them all, and none of its
    # own is dropped. Otherwise its entries are read first, and only the differences are applied.
    starts_empty: bool = False
    # Given a key: whether `kept` undoes a change that the import of a user's module makes to it.
    should_restore: Callable[[Any], bool] = lambda _key: True


Table = dict[str, Setting | Entries]
SETTINGS: Table = {}

# Packages whose imports are taken to change no setting.
_CHANGE_NOTHING = sys.stdlib_module_names | {"mpnb", "__mp_main__"}

# The settings that `kept` does not even read. An import can only add to them, and that must stay.
_NEVER_RESTORED = {"virtual subclasses"}

# These describe the machine, so a worker on a cluster keeps its own.
_MACHINES_OWN = {
    "resource limits", "umask", "DLL folders", "dlopen flags", "folder for bytecode",
    "writing of bytecode", "matplotlib fonts", "OpenCV threads",
}  # fmt: skip

# In a worker: the value of each setting that it was last given, or began with.
_applied: dict[str, Any] = {}
# The settings of libraries that a worker imported late, as they were at first.
first_values: dict[str, object] = {}
# The values in this process's template, and the last module that it imported. `apply` takes them.
_in_template: list[tuple[dict[str, object], str]] = []


def accessors(module: str, getter: str, setter: str, *, spread: bool = False) -> Setting:
    """Describe a setting with a getter and a setter, which with `spread` takes a tuple's parts.

    A misspelt getter is skipped in silence, since `read` takes it for one that this version of the
    library lacks. So each setting needs its `Row` in tests/integrations/test_settings.py, or in
    tests/state/test_settings.py if its library's other rows are there.
    """
    get, set_ = operator.attrgetter(getter), operator.attrgetter(setter)

    def apply(loaded: ModuleType, value: Any) -> None:
        if value != get(loaded)():
            set_(loaded)(*(value if spread else [value]))

    return Setting(module, lambda loaded: get(loaded)(), apply)


def keywords(module: str, getter: str, setter: str) -> Entries:
    """Describe settings whose getter gives a dict, and whose setter takes its items as keywords."""
    return Entries(
        module, operator.methodcaller(getter), lambda m, k, v: getattr(m, setter)(**{k: v})
    )


def attribute(module: str, path: str) -> Setting:
    """Describe a setting that is an attribute, at a dotted path from its module."""
    *parents, name = path.split(".")

    def apply(loaded: ModuleType, value: object) -> None:
        setattr(functools.reduce(getattr, parents, loaded), name, value)

    return Setting(module, operator.attrgetter(path), apply)


def threads(
    module: str,
    chosen: Callable[[Any], int | None],
    getter: str = "get_num_threads",
    setter: str = "set_num_threads",
) -> Setting:
    """Describe a library's number of threads.

    `chosen` gives None for the library's default, which leaves a worker its own share.
    """
    own: list[int] = []  # The worker's own share, while the notebook's choice is in force.

    def apply(loaded: ModuleType, count: int | None) -> None:
        if count is not None:
            if not own:
                own.append(getattr(loaded, getter)())
            getattr(loaded, setter)(count)
        elif own:
            getattr(loaded, setter)(own.pop())

    return Setting(module, lambda m: None if options.threads_per_worker else chosen(m), apply)


def unless_default(count: int, *defaults: int | None) -> int | None:
    return None if count in defaults else count


def read(but: Container[str] = ()) -> dict[str, Any]:
    """Return `(module's name, value)` for each setting of an imported module, by its name."""
    values = {}
    for name, setting in list(SETTINGS.items()):
        if name in but:
            continue
        module = sys.modules.get(setting.module)
        if issubclass(type(module), ModuleType) and not is_lazy(module):
            try:
                values[name] = setting.module, setting.read(module)
            except AttributeError:  # A version or a system without it.
                pass
            except Exception as error:
                text = f"The {name} of `{setting.module}` cannot be read ({one_line(error)})."
                fix = (
                    "if you have changed it, do so in a cell that starts with %%spawn_safe --setup"
                )
                journal.finding("state_not_sent", text, fix, about=name)
    return values


def for_another_machine(values: dict[str, Any]) -> dict[str, Any]:
    """Return what `read` gave, without what is this machine's and not the notebook's choice."""
    kept = {name: line for name, line in values.items() if name not in _MACHINES_OWN}
    if "TZ" not in surroundings.set_by_notebook():
        kept.pop("time zone", None)
    if "locale" in kept:  # Python starts with all categories at "C", except that of characters.
        module, categories = kept["locale"]
        chosen = {k: name for k, name in categories.items() if name != "C" and k != "LC_CTYPE"}
        kept["locale"] = module, chosen
    return kept


def _read_values(but: Container[str] = ()) -> dict[str, Any]:
    return {name: value for name, (_, value) in read(but).items()}


def apply(values: dict[str, Any]) -> None:
    """In a worker: apply what `read` gave in the kernel, now or as each module is imported."""
    if _in_template:
        known, last = _in_template.pop()
        new = itertools.takewhile(last.__ne__, reversed(sys.modules))
        # Any other import may have changed a setting.
        if all(name.partition(".")[0] in _CHANGE_NOTHING for name in new):
            _applied.update(known)
    for name, (module_name, value) in values.items():
        action = _apply if module_name in sys.modules else _apply_after_import
        when_imported(module_name, functools.partial(action, name, value))


def _apply_after_import(name: str, value: object, module: ModuleType) -> None:
    with contextlib.suppress(AttributeError):  # A version or a system without it.
        first_values.setdefault(name, SETTINGS[name].read(module))
    _apply(name, value, module)


def note_inherited() -> None:
    """In a forked worker, before its initializer: note that it has the notebook's settings."""
    _applied.update(_read_values())


def note_template() -> None:
    """Read a template's settings once for all its children.

    To read them in each child would copy hundreds of pages of memory.
    """
    values = _read_values()
    _in_template[:] = [(values, next(reversed(sys.modules)))]


def last_applied(name: str) -> Any:
    return _applied.get(name)


def change(name: str, now: object, wanted: object) -> None:
    """Take a setting from the value that it has `now` to the `wanted` one."""
    _applied[name] = now
    _apply(name, wanted, sys.modules[SETTINGS[name].module])


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Put back whatever settings a worker's import of one of the user's modules changes.

    The notebook's settings came after that module ran there, so they win here too.
    """
    # A worker that has none of the notebook's settings yet has nothing to keep.
    before = _read_values(but=_NEVER_RESTORED) if _applied else {}
    try:
        yield
    finally:
        if before:
            for name, (module, now) in read(but=_NEVER_RESTORED).items():
                # A library that this very import brought in has no value from before.
                wanted = before.get(name, _applied.get(name, now))
                setting = SETTINGS[name]
                if isinstance(setting, Entries):
                    for key in wanted.keys() & now.keys():
                        if setting.should_restore(key) and differs(wanted[key], now[key]):
                            setting.put(sys.modules[module], key, wanted[key])
                elif differs(wanted, now):
                    setting.apply(sys.modules[module], wanted)


def _apply(name: str, value: object, module: ModuleType) -> None:
    setting = SETTINGS[name]  # Which is there once its library is.
    if name in _applied and not differs(_applied[name], value):
        return  # The worker keeps what its initializer or a task has set since.
    with contextlib.ExitStack() as stack:
        # The notebook has already heard about deprecated ones. Leaving this block would undo
        # a change to the filters or to `showwarning`.
        if setting.module not in ("warnings", "logging"):
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        if isinstance(setting, Setting):
            setting.apply(module, value)
        else:
            if (before := _applied.get(name)) is None:
                before = {} if setting.starts_empty else setting.read(module)
            _apply_entries(setting, module, before, value)
    _applied[name] = value


def _apply_entries(entries: Entries, module: ModuleType, before: Any, now: Any) -> None:
    for key in before:
        if entries.drop and key not in now:
            entries.drop(module, key)
    for key, value in now.items():
        if key not in before or differs(before[key], value):
            entries.put(module, key, value)


def differs(one: object, other: object) -> bool:
    try:
        return one is not other and (type(one) is not type(other) or bool(one != other))
    except (TypeError, ValueError):  # An array has no single answer.
        return True


def when_imported(name: str, action: Action) -> None:
    """Run an action on a module now, or else once it has been imported.

    If it runs now, an error fails the delivery. If it runs later, it must not fail that import.
    """
    if module := sys.modules.get(name):
        action(module)
    else:
        patcher.when_imported(name, f"copying the notebook's settings of {name}", action)
