"""Describes each platform that a notebook is checked for: what it answers and what it lacks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    name: str
    start_methods: tuple[str, ...]  # The default comes first.
    facts: dict[str, object]  # By dotted name, with "()" for what a call returns.
    missing_modules: dict[str, str]  # The fix for each module that it lacks.
    missing_names: dict[str, str]  # The same for dotted names.


def _table(fixes: dict[str, str]) -> dict[str, str]:
    """Give each name its own entry. The keys of `fixes` are names with spaces between them."""
    return {name: fix for names, fix in fixes.items() for name in names.split()}


def _facts(platform: str, family: str, system: str, minor: int) -> dict[str, object]:
    return {
        "sys.platform": platform,
        "os.name": family,
        "os.sep": "\\" if family == "nt" else "/",
        "sys.version_info": (3, minor, 0),
        "platform.system()": system,
    }


_ON_UNIX = 'use it only under `if sys.platform != "win32":`'
_ON_WINDOWS = 'use it only under `if sys.platform == "win32":`'

_UNIX_MODULES = _table(
    {
        "resource": f"measure memory and time with psutil, or {_ON_UNIX}",
        "fcntl": f"lock files with the filelock package, or {_ON_UNIX}",
        "pwd grp": f"get the user from `getpass.getuser()` or `Path.home()`, or {_ON_UNIX}",
        "termios tty pty syslog posix": _ON_UNIX,
    }
)
_WINDOWS_MODULES = _table({"winreg winsound msvcrt _winapi": _ON_WINDOWS})
_REMOVED_MODULES = _table(
    {
        "imp": "use importlib",
        "asyncore asynchat": "use asyncio",
        "smtpd": "use the aiosmtpd package",
        "cgi cgitb imghdr sndhdr aifc sunau nntplib telnetlib xdrlib mailcap audioop crypt": (
            "Python no longer ships it: drop the import, or depend on a package that replaces it"
        ),
    }
)
_UNIX_NAMES = _table(
    {
        "os.fork os.forkpty os.wait os.wait3 os.wait4 os.WNOHANG": (
            "put the child's code in a function, and run it with `multiprocessing.Process` "
            "after `%load_ext mpnb`"
        ),
        "signal.SIGALRM signal.alarm signal.setitimer signal.ITIMER_REAL": (
            "run the work in a Pool, and limit its time with `apply_async(...).get(timeout)`"
        ),
        "signal.SIGKILL os.killpg": "call `kill()` on the Process, Popen or psutil.Process",
        "signal.SIGUSR1 signal.SIGUSR2": "tell the other process with a `multiprocessing.Event`",
        "signal.SIGSTOP signal.SIGCONT": "use `suspend()` and `resume()` of psutil.Process",
        "os.uname": "use `platform.uname()`",
        "os.getloadavg os.nice os.setpriority os.sysconf": f"use psutil, or {_ON_UNIX}",
        "os.statvfs": "use `shutil.disk_usage()`",
        "os.mkfifo": "use `multiprocessing.Pipe()`",
        "os.getuid os.geteuid os.getgid os.setsid os.setpgrp os.getpgid os.register_at_fork "
        "os.chown signal.SIGHUP signal.SIGQUIT signal.SIGCHLD signal.SIGPIPE signal.pause "
        "signal.pthread_sigmask socket.AF_UNIX time.tzset": _ON_UNIX,
    }
)
_LINUX_NAMES = _table(
    {
        "os.sched_getaffinity": "count cores with `os.cpu_count()`",
        "os.sched_setaffinity os.memfd_create os.posix_fadvise select.epoll": (
            'use it only under `if sys.platform == "linux":`'
        ),
    }
)
_WINDOWS_NAMES = _table({"os.startfile os.add_dll_directory ctypes.windll": _ON_WINDOWS})

WINDOWS = Platform(
    "Windows",
    ("spawn",),
    _facts("win32", "nt", "Windows", 11),
    _UNIX_MODULES,
    _UNIX_NAMES | _LINUX_NAMES,
)
MACOS = Platform(
    "macOS",
    ("spawn", "fork", "forkserver"),
    _facts("darwin", "posix", "Darwin", 11),
    _WINDOWS_MODULES,
    _LINUX_NAMES | _WINDOWS_NAMES,
)
LINUX_3_14 = Platform(
    "Linux with Python 3.14",
    ("forkserver", "fork", "spawn"),
    _facts("linux", "posix", "Linux", 14),
    _WINDOWS_MODULES | _REMOVED_MODULES,
    _WINDOWS_NAMES,
)
PLATFORMS = WINDOWS, MACOS, LINUX_3_14
