"""Two hosts on one machine: network namespaces joined by a veth pair, with no other route. Needs no root."""

import contextlib
import subprocess
import time
from pathlib import Path

from nixl_connector.tools.process import Server


class Host:
    """Lives as long as a sleeping process does, so nothing is left to clean up."""

    def __init__(self, stack, logs, number, beside=None):
        self.stack, self.logs = stack, logs
        self.ipv4, self.ipv6 = f"192.0.2.{number}", f"2001:db8::{number}"  # Reserved for documentation.
        make = [*beside.enter, "unshare"] if beside else ["unshare", "--user", "--map-root-user"]
        name = f"host-{number}"
        holder = Server(name, [*make, "--net", "sleep", "infinity"], url="", log=logs / f"{name}.log")
        self.pid = stack.enter_context(holder).process.pid
        while Path(f"/proc/{self.pid}/comm").read_text() != "sleep\n":
            holder.raise_if_dead()
            time.sleep(0.01)
        self.enter = ("nsenter", "--target", str(self.pid), "--user", "--net", "--preserve-credentials")

    def run(self, words):
        subprocess.run([*self.enter, *words.split()], check=True)

    def serve(self, name, command, url, env):
        log = self.logs / f"{name}.log"
        server = Server(name, [*self.enter, *map(str, command)], url=url, log=log, env=env)
        probe = [*self.enter, "curl", "--noproxy", "*", "--max-time", "2", "-sf", f"{url}/health"]
        server.is_healthy = lambda: subprocess.run(probe, capture_output=True).returncode == 0
        return self.stack.enter_context(server)

    def received_bytes(self):
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        (line,) = [line for line in lines if "eth0:" in line]
        return int(line.partition(":")[2].split()[0])

    def sending_at(self, megabits_per_s):
        return self.queueing(f"tbf rate {megabits_per_s}mbit burst 128kb limit 256kb")

    @contextlib.contextmanager
    def queueing(self, discipline):
        self.run(f"tc qdisc replace dev eth0 root {discipline}")
        try:
            yield
        finally:
            self.run("tc qdisc replace dev eth0 root pfifo limit 1000")


@contextlib.contextmanager
def partition(first, second):
    """Every packet between them vanishes, and nobody is told."""
    with first.queueing("pfifo limit 0"), second.queueing("pfifo limit 0"):
        yield


@contextlib.contextmanager
def two_hosts(logs):
    with contextlib.ExitStack() as stack:
        first = Host(stack, logs, 1)
        second = Host(stack, logs, 2, beside=first)
        first.run(f"ip link add name eth0 type veth peer name eth0 netns {second.pid}")
        for host in (first, second):
            host.run(f"ip address add {host.ipv4}/24 dev eth0")
            host.run(f"ip address add {host.ipv6}/64 dev eth0 nodad")
            host.run("ip link set eth0 up")
            host.run("ip link set lo up")
        yield first, second
