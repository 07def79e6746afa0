"""Validates `%config Mpnb`, and copies its values to `mpnb.base.options`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from traitlets import Bool, Enum, Float, Int, List, TraitError, validate
from traitlets.config import Config, Configurable

from mpnb.base import deferred, journal
from mpnb.base.options import Options, options

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_NAMES = Options.__dataclass_fields__


class Mpnb(Configurable):
    # There is one trait for each field of `Options`, with the same name.
    warm_start = Enum(
        [True, False, "spares"],
        True,
        help='Keep a ready process so that workers start at once. "spares" uses, on Linux too, '
        "the spare processes of Windows and macOS.",
    ).tag(config=True)
    device_transport = Enum(
        ["auto", "host", "ipc"], "auto", help="How CUDA tensors go from the kernel to workers."
    ).tag(config=True)
    threads_per_worker = Int(
        None, allow_none=True, min=1, help="None: the notebook's own choice, else cores / workers."
    ).tag(config=True)
    worker_devices = List[Any](
        help="Values of CUDA_VISIBLE_DEVICES, dealt to workers in turn."
    ).tag(config=True)
    start_timeout = Float(
        None, allow_none=True, min=0.001, help="Seconds that a worker may take to start."
    ).tag(config=True)
    stall_after = Float(
        60, min=0.01, help="Seconds of no progress and no CPU use before a `stalled` finding."
    ).tag(config=True)
    sample_retries = Int(0, min=0, help="Times that a loader tries a failing sample again.").tag(
        config=True
    )
    skip_bad_samples = Bool(False, help="Leave a failing sample out, and report it.").tag(
        config=True
    )
    auto_show = Bool(False, help="Show the dashboard under a cell that starts workers.").tag(
        config=True
    )
    reuse_workers = Bool(
        True, help="Where there is no template, reset a worker that ends cleanly and use it again."
    ).tag(config=True)
    task_timeout = Float(
        None, allow_none=True, min=0.001, help="Seconds that one item of a pool may run."
    ).tag(config=True)
    replace_crashed_workers = Bool(
        False, help="An executor survives a dead worker, and only that worker's future fails."
    ).tag(config=True)
    joblib = Bool(True, help="joblib's default backend runs on mpnb's workers.").tag(config=True)
    progress = Bool(
        True, help="A cell that has waited two seconds for a job shows its progress."
    ).tag(config=True)

    @classmethod
    def for_shell(cls, shell: InteractiveShell) -> Mpnb:
        """Make the configuration from the shell's values, and publish each change from now on.

        IPython remembers a value that `%config` refused. Such a value is dropped with a message, so
        that it cannot stop a reload.
        """
        config = cls()
        config.observe(lambda change: publish(change.name, change.new), list(_NAMES))
        for name, value in dict(shell.config.get("Mpnb", {})).items():
            try:
                config.update_config(Config({"Mpnb": {name: value}}))
            except TraitError as error:
                del shell.config.Mpnb[name]
                journal.say(f"{error} Its default is used.")
        return config

    @validate("worker_devices")
    def _as_text(self, proposal: Any) -> list[str]:
        if not all(type(device) in (str, int) for device in proposal.value):
            raise TraitError(
                f'worker_devices must be a list such as ["0", "1"], not {proposal.value!r}'
            )
        return [str(device) for device in proposal.value]


def publish(name: str, value: object) -> None:
    """Set an option, and restart the processes that were started ahead if it affects them."""
    setattr(options, name, value)
    if name in ("warm_start", "worker_devices", "reuse_workers") and deferred.is_loaded():
        from mpnb.start.in_kernel.warm import warm

        was_on = warm.is_on
        warm.release()
        if was_on:
            warm.prepare()


def check_name(name: str) -> None:
    """Raise `TypeError`, with a suggestion, if mpnb has no setting of this name."""
    if name not in _NAMES:
        import difflib

        nearest = difflib.get_close_matches(name.lower(), _NAMES, 1, 0.5)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has: {', '.join(_NAMES)}."
        raise TypeError(f"mpnb has no setting {name!r}. {hint}")


def checked(settings: dict[str, object]) -> dict[str, object]:
    """Validate settings, and return them as `%config` would hold them.

    Nothing is applied here, so one bad setting means that none is.
    """
    scratch = Mpnb()
    for name, value in settings.items():
        check_name(name)
        try:
            setattr(scratch, name, value)
        except TraitError as error:
            raise ValueError(str(error)) from None
    return {name: getattr(scratch, name) for name in settings}
