"""The janitor: a small process that outlives the kernel, to end its workers and remove its files.

No handler runs after SIGKILL, so the janitor waits for its channel to close instead. Each of its
duties is a pid to end (negative for all that the process leads, as `kill` has it) or a glob
pattern of paths to remove. `main` runs in the janitor, and
`Janitor` is the kernel's side. A worker passes its duties to its parent, unless that is on
another machine.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import glob
import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterable

from mpnb.base import log
from mpnb.base.host import host, without_debugger
from mpnb.base.messages import Request
from mpnb.system import Channel, Child, Handle, end_descendants, machine, start_detached, transient
from mpnb.system.starts import starting

_REMOVAL_PATIENCE = 10.0
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def python_command(module: str, executable: str | None = None, *flags: str) -> list[str]:
    """Build the command that runs `main()` of one of mpnb's modules, wherever mpnb was found."""
    # The user's folder stays off the path until mpnb is in, as a file there could hide a module.
    program = (
        f"import sys; sys.path.append({_PACKAGE_PARENT!r}); "
        f"from mpnb.system import transient; transient.prefix = {transient.prefix!r}; "
        f"from {module} import main; sys.path.pop(); main()"
    )
    return [executable or sys.executable, *flags, "-P", "-c", program]


class Watch(Request[None]):
    """Give the janitor a duty. A worker's request goes by way of the kernel."""

    duty: int | str
    since: float

    def answer(self) -> None:
        janitor.watch(self.duty)


class Forget(Request[None]):
    """Take a duty back, as the process has ended or the paths have been removed."""

    duty: int | str

    def answer(self) -> None:
        janitor.forget(self.duty)


class FetchFolder(Request[str]):
    """Asks for the kernel's temporary folder, which outlasts a worker that is killed."""

    def answer(self) -> str:
        return janitor.folder()


class Janitor:
    """Starts the janitor when it is first needed, and again if it is lost, with all its duties."""

    def __init__(self) -> None:
        self.child: Child | None = None
        self._channel: Channel | None = None
        self._duties: dict[int | str, float] = {}  # Pids and path patterns, with when they came.
        # A spare is watched for itself, and for each worker that it becomes.
        self._watchers: collections.Counter[int | str] = collections.Counter()
        self._lock = threading.RLock()
        self._folder: str | None = None

    def watch(self, duty: int | str) -> None:
        """Have a process that we started ended, or paths removed, when the kernel ends."""
        if ask := host.ask_here:
            ask(Watch(duty, time.time()))
            return
        self._assign(duty)
        if isinstance(duty, int):
            with log.ignoring(OSError, doing="finding the temporary folder"):
                self._assign(transient.pattern())

    def _assign(self, duty: int | str) -> None:
        """Give the janitor a duty, and start it if need be."""
        with self._lock:
            if duty in self._duties and isinstance(duty, str):
                return
            self._duties[duty] = time.time()
            self._watchers[duty] += 1
            if self._tell([Watch(duty, self._duties[duty])]):
                return
        # A fork would keep `subprocess`'s pipes open, and the start would then wait for its end.
        with starting, self._lock:
            duties: list[Watch | Forget] = [Watch(*known) for known in self._duties.items()]
            if not self._tell(duties):  # Unless another thread has started one meanwhile.
                self._start()
                self._tell(duties)

    def forget(self, duty: int | str) -> None:
        """Undo one `watch`. The duty is dropped when no one watches it any more."""
        if ask := host.ask_here:
            with log.ignoring(OSError, EOFError, doing="telling the janitor"):
                ask(Forget(duty))
            return
        with self._lock:
            self._watchers[duty] -= 1
            if self._watchers[duty] <= 0:
                del self._watchers[duty]
                if self._duties.pop(duty, None):
                    self._tell([Forget(duty)])

    def watch_descendants(self, leader: int) -> None:
        """Watch a process that will call `lead_descendants`, and all that it starts."""
        self.watch(-leader)

    def end_descendants(self, leader: int) -> None:
        end_descendants(leader)
        self.forget(-leader)

    def _tell(self, messages: list[Watch | Forget]) -> bool:
        """Send these to the janitor. Returns False if there is none that is listening."""
        if self.child and machine.is_stopped(self.child.pid):  # Its channel would fill up.
            return False
        try:
            if self._channel:
                self._channel.send(pickle.dumps(messages))
        except OSError:
            return False
        return self._channel is not None

    def _start(self) -> None:
        if self.child:
            self.child.kill()
            self.child.wait(1)
        self.child = self._channel = None
        channel, theirs = Channel.pair()
        with (
            contextlib.closing(theirs),
            without_debugger(),
            log.ignoring(OSError, doing="starting the janitor"),
        ):
            self.child, self._channel = start_detached(python_command(__name__), theirs), channel

    def dismiss_if_idle(self) -> None:
        """End the janitor, unless a watched process is running or the folder has files in it."""
        with self._lock:
            # A worker may have ended before it could tell of the end of its own workers.
            pids = (abs(duty) for duty in self._duties if isinstance(duty, int))
            if self._channel and self.child and not any(map(machine.exists, pids)):
                if self._folder and os.path.isdir(self._folder) and os.listdir(self._folder):
                    return
                self.remove_folder()
                _remove(duty for duty in self._duties if transient.prefix in str(duty))
                self.child.kill()
                self.child.wait(5)
                self._channel = self.child = None
                self._duties.clear()
                self._watchers.clear()

    def folder(self) -> str:
        """Return this kernel's private temporary folder, making it if need be."""
        if ask := host.ask_here:
            return ask(FetchFolder())
        if (folder := self._folder) and os.path.isdir(folder):
            return folder
        with starting, self._lock:  # In the order in which `watch` takes them.
            if not (self._folder and os.path.isdir(self._folder)):
                self._folder = self.make_folder(tempfile.gettempdir(), "mpnb-")
                atexit.register(self.remove_folder)
            return self._folder

    def make_folder(self, parent: str, prefix: str) -> str:
        """Make a private folder, of which the janitor is told first, so that no kill leaves it."""
        folder = os.path.abspath(os.path.join(parent, prefix + os.urandom(6).hex()))
        self.watch(glob.escape(folder))
        os.mkdir(folder, 0o700)
        return folder

    def remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            if not os.path.exists(self._folder):  # Or else it is left to the janitor.
                self._folder = None


janitor = Janitor()  # Unloading calls `dismiss_if_idle`. A forked child begins with an empty one.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: Janitor.__init__(janitor))


def main() -> None:
    """In the janitor: collect duties until the channel closes, then carry them out."""
    import psutil

    os.chdir(os.path.abspath(os.sep))  # On Windows, a folder in use cannot be removed.
    channel = Channel(Handle(int(sys.argv[1])))
    duties: dict[int | str, float] = {}
    with contextlib.suppress(EOFError, OSError):
        while True:
            data, _ = channel.receive()
            for message in pickle.loads(data):
                match message:
                    case Watch(duty, since):
                        duties[duty] = since
                    case Forget(duty):
                        duties.pop(duty, None)
    ended = []
    for duty, since in duties.items():
        if not isinstance(duty, int):
            continue
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(abs(duty))
            # A process made after we heard of the pid is a stranger. Boot time is good to 1 s.
            if process.create_time() >= since + 1:
                continue
            process.kill()
            ended.append(process)
        if duty < 0:
            end_descendants(-duty)
    psutil.wait_procs(ended, timeout=0.5)
    _remove(duties)


def _remove(duties: Iterable[int | str]) -> None:
    """Remove the files and folders that these duties name, and retry for a while.

    Windows keeps a file for as long as a dying process has it open.
    """
    paths = [path for duty in duties if isinstance(duty, str) for path in glob.glob(duty)]
    deadline = time.monotonic() + _REMOVAL_PATIENCE
    while paths and time.monotonic() < deadline:
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(path)
        paths = list(filter(os.path.lexists, paths))
        time.sleep(0.1 if paths else 0)
