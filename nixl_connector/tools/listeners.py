"""Starts and finds the `--listen` processes of `conformance`, `bench` and `speedtest`."""

import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.errors import CommandError
from nixl_connector.tools.channel import Channel, NoAnswer, trust_for
from nixl_connector.tools.host import free_port
from nixl_connector.tools.process import POLL_S, Server
from nixl_connector.tools.rpc import CALL_TIMEOUT_S, Remote, RemoteError
from nixl_connector.trust import Address, Trust

READY = "Ready for `nixl-connector"
START_TIMEOUT_S = 300


def connect(channel: Channel, address: Address, command: str, timeout_s: float = CALL_TIMEOUT_S) -> Remote:
    """Connect to the listener of `command`, or tell the user how to start one."""
    try:
        return Remote(channel, address, command, timeout_s)
    except NoAnswer as error:
        remedy = (
            f"Start `nixl-connector {command} --listen HOST:PORT` there, with the same secret and release"
        )
        raise CommandError(
            f"found no listener at {address}: {error}. {remedy}, and wait until it is ready."
        ) from None
    except RemoteError as error:
        raise CommandError(
            f"{address} refuses: {error}. Check that both hosts have the same release."
        ) from None


def listen_command(command: str, address: Address, device: str = "cpu") -> list[str]:
    return [sys.executable, "-m", "nixl_connector", command, "--device", device, "--listen", str(address)]


def say_ready(command: str, address: Address) -> None:
    print(f"{READY} {command} --peer` at {address}. Ctrl-C ends it.", flush=True)


def wait_ready(server: Server) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not any(line.startswith(READY) for line in server.log_tail()):
        server.raise_if_dead()
        if time.monotonic() > deadline:
            raise CommandError(f"{server.name} did not start in {START_TIMEOUT_S} s. Its log is {server.log}")
        time.sleep(POLL_S / 4)


@contextmanager
def local_listener(
    name: str,
    command: str,
    device: str,
    *,
    env: Mapping[str, str] | None = None,
    trust: Trust | None = None,
    log: Path | None = None,
    while_it_starts: Callable[[], None] = lambda: None,
) -> Iterator[tuple[Address, Trust]]:
    """Run the listener of `command` on loopback, and yield once it is ready.

    Unless they are given, it gets a secret of its own and a temporary log.
    """
    address = Address("127.0.0.1", free_port())
    trust = trust or Trust((secrets.token_hex(32).encode(),))
    folder = tempfile.mkdtemp(prefix="nixl-connector-")
    env = {**(env or {}), SECRET_VARIABLE: os.fsdecode(b",".join(trust.secrets)), "TMPDIR": folder}
    words = listen_command(command, address, device)
    with ExitStack() as clean_up:
        clean_up.callback(shutil.rmtree, folder)
        with Server(name, words, url="", log=log or Path(folder, "engines.log"), env=env) as server:
            while_it_starts()
            try:
                wait_ready(server)
            except CommandError:
                if log is None:
                    clean_up.pop_all()  # The error sends its reader to the log.
                raise
            yield address, trust


@contextmanager
def sending_host(
    command: str, peer: Address | None, device: str, meanwhile: Callable[[], None] = lambda: None
) -> Iterator[tuple[Remote, Trust]]:
    """Connect to the listener of `command` at `peer`, or without one to a listener started on this host."""
    with ExitStack() as stack:
        if peer is not None:
            trust = trust_for(peer)
            meanwhile()
        else:
            if device == "cpu":  # UCX would open its unguarded ports on every interface.
                os.environ.setdefault("UCX_NET_DEVICES", "lo")
            peer, trust = stack.enter_context(
                local_listener("the sending process", command, device, while_it_starts=meanwhile)
            )
        yield connect(stack.enter_context(Channel(trust)), peer, command), trust
