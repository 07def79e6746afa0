"""Lists the code, globals and own modules that a function reaches, each with its digest."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from types import FunctionType, ModuleType
from typing import Any

from mpnb.base.errors import TransferError
from mpnb.base.host import host
from mpnb.checkpoints import sources
from mpnb.checkpoints.digests import Digester, Namespace, Reached, are_atoms, home_of
from mpnb.checkpoints.keys import Callee
from mpnb.namespace import bytecode, identity, ownership, scripts, serials
from mpnb.namespace.bytecode import Reads
from mpnb.namespace.serials import MISSING
from mpnb.serialize import inspection
from mpnb.state.modules import baseline
from mpnb.state.modules.accessors import VARIABLES
from mpnb.state.receiver import global_value

Initializer = tuple[object, tuple[object, ...]]  # A function or None, and its arguments.

_READS_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__"}
_READS_ENVIRONMENT = {"environ", "getenv"}


def _value_of(namespace: Namespace, name: str) -> object:
    """Return a global of the user's, or `MISSING`."""
    if namespace is not host.main_namespace:
        return namespace.get(name, MISSING)
    if host.in_worker:  # In a background cell, it may not have been sent yet.
        with contextlib.suppress(KeyError, TransferError):
            global_value(name)
    value = namespace.get(name, MISSING)
    return MISSING if host.hidden.get(name, MISSING) is value else value


class Dependencies:
    """What one function reaches in one job. More may come to light with each of its inputs.

    Whoever digests an input notes its classes and functions in `reached`, and then calls `follow`.
    """

    def __init__(self, callee: Callee, initializer: Initializer) -> None:
        self.reached = Reached()
        self.unreadable: dict[str, str] = {}  # What cannot be compared, and the type at fault.
        self._digests: dict[str, str] = {}
        self._new: dict[str, str] = {}
        self._values: list[tuple[Namespace, str, object]] = []
        self._imports: set[str] = set()
        self._followed = 0
        self.edited_at: dict[str, float] = {}  # Of the modules that only workers import.
        function, arguments = initializer
        # Workers have their own values of these, whatever the notebook's are.
        reads = bytecode.reads_of_function(function) if type(function) is FunctionType else Reads()
        self._own = reads.stores - reads.names
        self._fingerprints: dict[str, tuple[object, bytes]] = {}  # Of the small values.
        self._digester = Digester(self.reached, as_global=True)
        self._add("the initializer", (function, arguments) if function else None)
        self._follow()
        self.initializers_names = self.names
        self._add(f"{callee.name}()", callee.code(self._digester))
        self._add("the version of Python", sys.version_info[:2])
        self._follow()
        # If the file lacks one of these, an earlier run had not imported that module at all.
        self.assigned_in_modules = {
            label for label, place in self.reached.variables.items() if _is_assigned(*place)
        }

    @property
    def names(self) -> list[str]:
        """The notebook's globals among them."""
        return [name for namespace, name, _ in self._values if namespace is host.main_namespace]

    def is_rebound(self) -> bool:
        """Whether a global has been assigned since it was read."""
        return any(space.get(name, MISSING) is not was for space, name, was in self._values)

    def changed_in_place(self) -> list[str]:
        """Return the small globals that no longer hold what they did when they were read."""
        pairs = self._fingerprints.items()
        return [label for label, (value, was) in pairs if inspection.fingerprint(value) != was]

    def _add(self, label: str, value: object) -> None:
        # A digester for each, so that an object which two of them share is reported for both.
        digester = Digester(self.reached, as_global=True)
        self._digests[label] = self._new[label] = digester.digest(value)
        if digester.unreadable:
            self.unreadable[label] = digester.unreadable[0]

    def follow(self) -> dict[str, str]:
        """Digest all that has been reached, and return the digests that are new, by name."""
        self._follow()
        new, self._new = self._new, {}
        return new

    def _follow(self) -> None:
        while self._followed != len(self.reached):
            self._followed = len(self.reached)
            self._reach_attributes()
            self._reach_evaluated_names()
            self._add_variables()
            self._add_sources()
            self._add_environment()

    def _add_variables(self) -> None:
        for label, (namespace, name) in list(self.reached.variables.items()):
            if label in self._digests or label in self._own:
                continue
            value = _value_of(namespace, name)
            self._values.append((namespace, name, namespace.get(name, MISSING)))
            if type(value) is str:  # It may be the name of an environment variable.
                self.reached.texts.add(value)
            elif _can_change(value) and (fingerprint := inspection.fingerprint(value)):
                self._fingerprints[label] = value, fingerprint
            if value is MISSING:  # A built-in, which a global may come to hide.
                self._add(label, ("unbound",))
            elif _is_defined_as(value, namespace, name):
                self._add(label, self._digester.body(value))
            else:
                self._add(label, [value])

    def _reach_attributes(self) -> None:
        """Reach the attributes of modules that the code names.

        Of an installed module, only a plain setting counts, or the user's code that was put there.
        """
        reached = self.reached
        for module_name, module in list(reached.modules.items()):
            namespace = identity.module_dict(module)
            is_installed = ownership.file_of(module) or module_name in sys.stdlib_module_names
            is_own = ownership.is_users(module_name) or not is_installed
            reads_all = is_own and not _READS_ANY_ATTRIBUTE.isdisjoint(reached.words)
            for name in list(namespace) if reads_all else reached.words & namespace.keys():
                if not scripts.is_special(name) and (is_own or _is_setting(namespace[name])):
                    reached.variables[f"{module_name}.{name}"] = namespace, name

    def _reach_evaluated_names(self) -> None:
        """Reach the globals that the code's strings name, if it may look names up as it runs."""
        if self.reached.evaluates:
            self.unreadable["any global"] = "that the code finds with eval or globals()"
            words = {word for text in self.reached.texts for word in re.findall(r"\w+", text)}
            for name in filter(serials.is_user_name, words):
                self.reached.variables[name] = host.main_namespace, name

    def _add_sources(self) -> None:
        while waiting := self.reached.imports - self._imports:
            self._imports |= waiting
            for name in waiting:
                if source := sources.of_module(name):
                    self._add(f"module {name}", source.digest)
                    self.reached.imports |= source.imports
                    if name in sys.modules:
                        self.reached.modules[name] = sys.modules[name]
                    else:
                        self.edited_at[name] = source.edited_at

    def _add_environment(self) -> None:
        if not _READS_ENVIRONMENT.isdisjoint(self.reached.words):
            for name in filter(str.isidentifier, self.reached.texts):
                if (label := f"os.environ[{name!r}]") not in self._digests:
                    self._add(label, os.environ.get(name))


def _is_defined_as(value: object, namespace: Namespace, name: str) -> bool:
    """Whether a global is the class or the function of that name, and no mere alias of one."""
    is_named = identity.is_definition(value) and getattr(value, "__qualname__", None) == name
    return is_named and home_of(value) is namespace


def _can_change(value: object) -> bool:
    return not (value is MISSING or are_atoms([value]) or type(value) in (FunctionType, ModuleType))


def _is_assigned(namespace: Namespace, name: str) -> bool:
    """Whether this is a variable of a module, and has been assigned since that was imported."""
    module = sys.modules.get(str(namespace.get("__name__")))
    imported: Any = baseline.original(module, VARIABLES)
    if imported is None:
        return False
    return baseline.dereference(imported.get(name, MISSING)) is not namespace.get(name, MISSING)


def _is_setting(value: object) -> bool:
    if identity.is_definition(value):
        return ownership.is_users_code(value)
    return are_atoms([value]) or type(value) is ModuleType
