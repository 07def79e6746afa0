"""Imitates on Linux what is known of macOS, in each Python that has this folder on its path.

To mpnb's own code the platform is "darwin", with no `/proc`, no `memfd` and no `O_TMPFILE`. There
are 256 descriptors, channels hold 8 kB, and descriptors are often refused with EMSGSIZE.
"""

import errno
import itertools
import os
import resource
import socket
import sys

BUFFER = 8192


def called_by_mpnb():
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("pathlib"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("mpnb.")


class Platform(str):
    def __eq__(self, other):
        return other == ("darwin" if called_by_mpnb() else "linux")

    def __ne__(self, other):
        return other != ("darwin" if called_by_mpnb() else "linux")

    def __hash__(self):
        return hash("darwin" if called_by_mpnb() else "linux")


def refuse_proc(event, arguments):
    is_read = event in ("open", "os.listdir", "os.scandir")
    if is_read and str(arguments[0]).startswith("/proc") and called_by_mpnb():
        raise FileNotFoundError(errno.ENOENT, "macOS has no /proc")


def socketpair(*arguments, stock=socket.socketpair):
    ends = stock(*arguments)
    for end in ends:
        stock_socket.setsockopt(end, socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER // 2)  # Doubled.
    return ends


def setsockopt(self, level, option, *value):
    if not (called_by_mpnb() and option in (socket.SO_SNDBUF, socket.SO_RCVBUF)):
        stock_socket.setsockopt(self, level, option, *value)


def sendmsg(self, buffers, ancillary=(), *rest):
    if ancillary and called_by_mpnb() and next(sends) % 2:
        raise OSError(errno.EMSGSIZE, "Message too long")
    return stock_socket.sendmsg(self, buffers, ancillary, *rest)


def sendall(self, data, *rest):
    if memoryview(data).nbytes >= 1 << 31:
        raise OSError(errno.EINVAL, "Invalid argument")
    stock_socket.sendall(self, data, *rest)


sends, stock_socket = itertools.count(1), socket.socket.__base__
sys.platform = Platform(sys.platform)
sys.addaudithook(refuse_proc)
for name in "memfd_create", "O_TMPFILE":  # Some builds of Python lack one already.
    vars(os).pop(name, None)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
socket.socketpair = socketpair
socket.socket.setsockopt, socket.socket.sendmsg, socket.socket.sendall = (
    setsockopt,
    sendmsg,
    sendall,
)
