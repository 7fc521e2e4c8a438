"""The choice of ports, which are bound only later and by another process."""

import os
import socket
import subprocess
import sys
from collections import deque
from contextlib import contextmanager

import pytest

from nixl_connector.tools import host

# Says what it got from a range so narrow that two choosers are sure to meet, and then waits for its end.
CHOOSER = """
import sys
from nixl_connector.tools import host
host.PORTS = range(20000, 20210)
print(*(host.free_port() for _ in range(80)), flush=True)
sys.stdin.read()
"""


@contextmanager
def chooser():
    command = [sys.executable, "-c", CHOOSER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        ports = set(process.stdout.readline().split())
        assert len(ports) == 80
        yield ports


@pytest.mark.slow
def test_two_processes_never_choose_the_same_port():
    with chooser() as first, chooser() as second:
        assert first.isdisjoint(second)


@pytest.mark.slow
def test_a_process_that_ends_leaves_its_ports_to_others():
    for _ in range(3):  # Together they take more than the range has.
        with chooser():
            pass


def test_a_server_can_listen_on_each_reserved_port():
    first = host.free_port(4)
    for port in range(first, first + 4):
        with socket.socket() as server:  # Without SO_REUSEADDR, which not every server sets.
            server.bind(("127.0.0.1", port))
            server.listen()
            assert host.bind_error("127.0.0.1", port) == "Address already in use"


def test_reservations_take_a_bounded_number_of_descriptors(monkeypatch):
    monkeypatch.setattr(host, "_reservations", reservations := deque())
    before = len(os.listdir("/proc/self/fd"))
    ports = {host.free_port() for _ in range(3 * host.MAX_RESERVATIONS)}
    assert len(ports) == 3 * host.MAX_RESERVATIONS
    assert len(os.listdir("/proc/self/fd")) - before < 2 * host.MAX_RESERVATIONS
    for reservation in reservations:
        reservation.close()
