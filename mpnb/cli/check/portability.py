"""Finds modules, names and start methods that the notebook uses and one platform lacks."""

import re

from mpnb.cli.check.expressions import Guard
from mpnb.cli.check.findings import Finding, Place
from mpnb.cli.check.library_calls import LibraryCalls
from mpnb.cli.check.platforms import LINUX_3_14, MACOS, PLATFORMS, WINDOWS, Platform
from mpnb.cli.check.statements import Caught
from mpnb.cli.check.values import MACHINE, NONE, Arguments, Constant, Items, Library, Value, literal

# Each of these names is treated as the one beside it, so that a rule need know only one spelling.
ALIASES = {
    "torch.multiprocessing": "multiprocessing",
    "multiprocessing.pool": "multiprocessing",
    "multiprocess.pool": "multiprocess",
    "multiprocess.cpu_count": "os.cpu_count",
    "psutil.cpu_count": "os.cpu_count",
    "concurrent.futures.process": "concurrent.futures",
    "torch.utils.data.dataloader": "torch.utils.data",
    "pytorch_lightning": "lightning",
    "lightning.pytorch": "lightning",
    "gym": "gymnasium",
    "gymnasium.envs.registration": "gymnasium",
    "io.open": "open",
    "get_ipython.magic": "get_ipython.run_line_magic",
}
# A dotted name that begins with one of these is `MACHINE`, unless the platform gives its value.
MACHINE_QUESTIONS = (
    *("sys.", "platform.", "os.environ", "os.getenv", "importlib.util.find_spec", "shutil.which"),
    *("torch.cuda.is_available", "torch.cuda.device_count", "torch.backends.mps.is_available"),
    *("torch.distributed.is_nccl_available", "socket.gethostname", "get_ipython.config"),
    *("psutil.WINDOWS", "psutil.MACOS", "psutil.LINUX", "psutil.POSIX"),
)
QUEUE_SIZE = re.compile(r"multiprocess(ing)?(\.get_context)?\.(Joinable)?Queue\.qsize")
NOT_EVERYWHERE = {name for platform in PLATFORMS for name in platform.missing_names}


class Portability(LibraryCalls):
    """The layer of the interpreter that answers as one platform would, and keeps findings."""

    def __init__(self, platform: Platform) -> None:
        super().__init__()
        self.platform = platform
        self.findings: list[Finding] = []

    def report(self, place: Place, code: str, message: str, fix: str) -> None:
        """Add a finding, unless a test of the machine guards this code."""
        if self.guard is not Guard.MACHINE:
            self.findings.append(Finding(place.cell, place.line, code, message, fix))

    def report_unless_caught(
        self, errors: list[str], place: Place, code: str, message: str, fix: str
    ) -> None:
        """Report an exception, or go to the notebook's handler for it.

        `errors` has the names by which the notebook could catch it.
        """
        if (handler := self.handler_for(*errors, "Exception", "BaseException")) is None:
            self.report(place, code, message, fix)
        elif self.guard is not Guard.MACHINE:
            raise Caught(handler)

    def require_start_method(self, method: object, asker: str, place: Place, fix: str) -> None:
        """Report that `asker` wants a start method, if it is missing here."""
        if method in ("fork", "forkserver") and method not in self.platform.start_methods:
            message = f"{asker} needs the {method} start method, which Windows does not have"
            self.report_unless_caught(["ValueError"], place, "needs_fork", message, fix)

    def imported(self, module: str, place: Place) -> Value:
        top, *rest = module.split(".")
        if fix := self.platform.missing_modules.get(top):
            errors = ["ImportError", "ModuleNotFoundError"]
            self.report_unless_caught(errors, place, "missing_module", f"`import {top}` fails", fix)
        value: Value = Library(ALIASES.get(top, top))
        for part in rest:
            value = self.attribute(value, part, place)
        return value

    def imported_from(self, module: Value, name: str, place: Place) -> Value:
        if isinstance(module, Library):
            dotted = f"{module.name}.{name}"
            if self._check_missing(dotted, place, "ImportError"):
                return MACHINE
        return self.attribute(module, name, place)

    def _check_missing(self, name: str, place: Place, error: str) -> bool:
        """Return whether this platform lacks a name, and report it if so."""
        if fix := self.platform.missing_names.get(name):
            self.report_unless_caught(
                [error], place, "missing_name", f"`{name}` is not available", fix
            )
        return fix is not None

    def library_value(self, name: str, place: Place, owner: Value | None = None) -> Value:
        name = ALIASES.get(name, name)
        if owner is None and name in self.globals:  # The notebook has assigned it.
            return self.globals[name]
        if name in self.platform.facts:
            return Constant(self.platform.facts[name])
        if self._check_missing(name, place, "AttributeError") or name == "os.uname":
            return MACHINE
        if name.startswith(MACHINE_QUESTIONS) and name not in ("sys.exit", "platform.system"):
            return MACHINE
        return Library(name, owner)

    def call_library(self, function: Library, arguments: Arguments, place: Place) -> Value:
        name, first = function.name, arguments.get(0)
        if f"{name}()" in self.platform.facts:
            return Constant(self.platform.facts[f"{name}()"])
        if name == "os.sched_getaffinity":
            return Items.of(map(Constant, range(8)))
        if name in ("hasattr", "getattr", "dir") and isinstance(first, Library):
            dotted = f"{first.name}.{literal(arguments.get(1))}"
            present = dotted not in self.platform.missing_names
            if name != "getattr":
                return Constant(present) if dotted in NOT_EVERYWHERE else MACHINE
            if len(arguments.positional) == 3 and not present:
                return arguments.get(2)
        if problem := self._unsupported(name, arguments):
            error, message, fix = problem
            self.report_unless_caught([error], place, "unsupported", message, fix)
        return super().call_library(function, arguments, place)

    def _unsupported(self, name: str, arguments: Arguments) -> tuple[str, str, str] | None:
        """Return the error, message and fix for a call that exists but raises here."""
        if self.platform is MACOS and QUEUE_SIZE.fullmatch(name):
            return (
                "NotImplementedError",
                "`qsize()` of a multiprocessing queue raises NotImplementedError",
                "use `empty()`, count the items yourself, or use a Manager's queue",
            )
        if self.platform is WINDOWS and name.startswith("subprocess."):
            hook = arguments.keywords.get("preexec_fn", NONE)
            if hook != NONE and hook is not MACHINE:
                return (
                    "ValueError",
                    f"`{name}` does not take `preexec_fn`",
                    "leave it out; `start_new_session=True` replaces `os.setsid`",
                )
        if self.platform is not LINUX_3_14 and name == "torch.distributed.init_process_group":
            backend = literal(arguments.get(0, "backend"))
            if backend == "nccl":
                return (
                    "RuntimeError",
                    "torch has the nccl backend on Linux only",
                    'use `"nccl" if torch.distributed.is_nccl_available() else "gloo"`',
                )
        return None
