"""Lets IPython's functions find a shell in a worker. The shell is made when they first ask."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from mpnb.base.host import host
from mpnb.base.patching import patcher


def _has_shell() -> bool:
    return host.in_worker and host.front_end != "script"


def _patch_shell_class(module: ModuleType) -> None:
    """Patch `InteractiveShell`, so that the worker's shell passes for its one instance."""
    base = module.InteractiveShell
    if base.initialized():  # This is the kernel.
        return

    def initialized(cls: object) -> bool:
        return (cls is base and _has_shell()) or bool(super(base, cls).initialized())

    def instance(cls: Any, *arguments: Any, **options: Any) -> Any:
        if cls is base and _has_shell() and base._instance is None:
            from mpnb.output.in_worker import shell

            return shell.get()
        return super(base, cls).instance(*arguments, **options)

    patcher.set(base, "initialized", classmethod(initialized))
    patcher.set(base, "instance", classmethod(instance))


def patch() -> None:
    patcher.when_imported(
        "IPython.core.interactiveshell", "display from workers", _patch_shell_class
    )
