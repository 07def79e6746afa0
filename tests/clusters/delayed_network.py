"""Runs a sweep on machines that are in network namespaces of their own, and cuts one off.

Run it as root in a new namespace: `unshare --net python -m tests.clusters.delayed_network`. Each
machine is joined to that one by a pair of tunnels, between which a thread passes packets late.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from pathlib import Path

from tests.clusters.dask_cluster import DaskCluster
from tests.kernel import wait_until

DELAY = 0.025  # Seconds, each way.
HUB = "10.77.0.1"
_TUNSETIFF, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001


def _run(command, wrapper=()):
    subprocess.run([*wrapper, *command.split()], check=True)


def _tunnel(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADERS))
    return descriptor


class Link:
    """A new namespace, and a slow line to it that can be cut."""

    def __init__(self, number, stack):
        self.address, self.is_cut = f"10.77.{number}.2", False
        holder = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "echo; read _"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        holder.stdout.readline()
        self.wrapper = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        near, far = f"near{number}", f"far{number}"
        ends = _tunnel(near), _tunnel(far)
        _run(f"ip link set {far} netns {holder.pid}")
        _run(f"ip link set {near} up mtu 60000")
        _run(f"ip route add {self.address} dev {near}")
        for command in (
            f"link set {far} up mtu 60000",
            f"addr add {self.address} dev {far}",
            f"route add default dev {far}",
            "link set lo up",
        ):
            _run(f"ip {command}", self.wrapper)
        for way in ends, ends[::-1]:
            threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source, target):
        on_the_way = collections.deque()
        with contextlib.suppress(OSError):
            while True:
                wait = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
                if select.select([source], [], [], wait)[0]:
                    on_the_way.append((time.monotonic() + DELAY, os.read(source, 1 << 16)))
                while on_the_way and on_the_way[0][0] <= time.monotonic():
                    _, packet = on_the_way.popleft()
                    if not self.is_cut:
                        os.write(target, packet)


def main():
    _run("ip link set lo up")
    _run(f"ip addr add {HUB} dev lo")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    with contextlib.ExitStack() as stack:
        links = [Link(number, stack) for number in (1, 2)]
        cluster = stack.enter_context(DaskCluster(0, host=HUB))
        for link in links:
            cluster.add_worker(host=link.address, wrapper=link.wrapper)
        notebook = stack.enter_context(cluster.notebook())
        cell = notebook.start("""
            import numpy as np
            table = np.arange(1_000_000)

            def look_up(n):
                with open("ran", "a") as marks:
                    marks.write(f"{n}\\n")
                time.sleep(0.02)
                return n, int(table[n]), machine()

            with mpnb.cluster(client), mp.Pool() as pool:
                results = list(pool.imap(look_up, range(1000)))
            assert [result[:2] for result in results] == [(n, n) for n in range(1000)]
            print("results from the first:", sum(r[2] == "machine-0" for r in results))
            print("done:", mpnb.status()["jobs"][-1]["done"])
        """)
        marks = [worker.folder / "ran" for worker in cluster.workers]
        wait_until(lambda: marks[0].exists() and len(marks[0].read_text().split()) > 100, 100)
        links[0].is_cut, cut_at = True, time.monotonic()
        assert not notebook.finish(cell).error, cell.traceback
        assert "done: 1000" in cell.output
        runs = collections.Counter(" ".join(path.read_text() for path in marks).split())
        print(f"{cell.output}finished {time.monotonic() - cut_at:.0f} s after the cut")
        print(f"items that ran twice: {runs.total() - len(runs)}")
        wait_until(cluster.is_clean, 200)
        print(
            f"the machine that was cut off had cleared up after {time.monotonic() - cut_at:.0f} s"
        )


if __name__ == "__main__":
    main()
