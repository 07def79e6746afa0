"""Channels, under the rules that macOS has for sockets."""

import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mpnb.system import Channel, Handle
from tests.kernel import posix_only, wait_until

pytestmark = posix_only


@pytest.fixture
def ends():
    ours, theirs = Channel.pair()
    yield ours, (theirs := Channel(theirs))
    ours.close()
    theirs.close()


def test_a_socket_stays_open_until_it_has_been_received(ends, monkeypatch):
    monkeypatch.setattr("mpnb.system.posix_channel._ON_MACOS", True)
    sent, peer = socket.socketpair()
    inode = os.fstat(sent.fileno()).st_ino

    def copies():
        paths = [f"/dev/fd/{name}" for name in os.listdir("/dev/fd")]
        return sum(os.path.exists(path) and os.stat(path).st_ino == inode for path in paths)

    ends[0].send(b"x", [handle := Handle(sent.detach())])
    handle.close()
    assert copies() == 1
    data, [received] = ends[1].receive()
    os.write(received.value, b"hello")
    received.close()
    with peer:
        assert (data, peer.recv(9), peer.recv(9)) == (b"x", b"hello", b"")


def test_descriptors_that_are_refused_at_first_are_sent_again(ends, monkeypatch):
    refusals, stock = [errno.EMSGSIZE, errno.ENOBUFS], socket.socket.sendmsg

    def sendmsg(*arguments):
        if refusals:
            raise OSError(refusals.pop(), "no room")
        return stock(*arguments)

    monkeypatch.setattr(socket.socket, "sendmsg", sendmsg)
    reader, writer = map(Handle, os.pipe())
    ends[0].send(b"x", [writer] * 70)
    data, handles = ends[1].receive()
    os.write(handles[-1].value, b"y")
    assert (data, len(handles), os.read(reader.value, 1), refusals) == (b"x", 70, b"y", [])


def test_a_long_message_goes_in_pieces(ends, monkeypatch):
    limit, stock, message = 100_000, socket.socket.sendall, os.urandom(350_000)

    def sendall(self, data):
        if len(data) > limit:
            raise OSError(errno.EINVAL, "too long")
        stock(self, data)

    monkeypatch.setattr(socket.socket, "sendall", sendall)
    monkeypatch.setattr("mpnb.system.posix_channel._MOST_AT_ONCE", limit)
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(ends[1].receive)
        ends[0].send(message)
        assert received.result() == (message, [])


def test_receipts_leave_no_descriptor(ends, monkeypatch):
    monkeypatch.setattr("mpnb.system.posix_channel._ON_MACOS", True)
    count = psutil.Process().num_fds
    before = count()
    for _ in range(20):
        ends[0].send(b"", [ends[0].handle])
        ends[1].receive()
    wait_until(lambda: count() <= before)
