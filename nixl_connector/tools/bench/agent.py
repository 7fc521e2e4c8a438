"""A host's part in the benchmark: a server that gives each connection a process of its own.

vLLM is imported once, before the forks. Each contender so gets fresh processes in a fraction of a
second, and leaves no thread or memory behind for the next.
"""

import gc
import importlib
import importlib.metadata
import os
import platform
import signal
import socket
import socketserver
import sys
import traceback
import typing
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

import msgspec

from nixl_connector.config import SECRET_VARIABLE
from nixl_connector.errors import CommandError
from nixl_connector.tools.bench.cells import ucx_environment
from nixl_connector.tools.bench.channel import (
    CONNECT_TIMEOUT_S,
    MAX_MESSAGE_BYTES,
    Address,
    Call,
    Reply,
    wrap,
)

READY = "Ready for `nixl-connector bench --peer`"
# What a connection can ask its process to be: (module, class).
SIDES = {"engine": ("engine_side", "EngineSide"), "raw": ("raw_side", "RawSide")}


def shared_secret() -> bytes:
    secret = os.environ.get(SECRET_VARIABLE, "").partition(",")[0].strip()
    if not secret:
        raise CommandError(
            f"two hosts need a shared secret. Set {SECRET_VARIABLE} to the same value on both "
            "(`openssl rand -hex 32` makes one)."
        )
    return secret.encode(errors="surrogateescape")


def serve(address: Address, device: str) -> None:
    """Runs until interrupted."""
    secret = shared_secret()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            server.socket.close()
            connection = wrap(self.request)
            signal.alarm(CONNECT_TIMEOUT_S)  # Ends this process if the caller stays silent.
            try:
                deliver_challenge(connection, secret)
                answer_challenge(connection, secret)
                signal.alarm(0)
                Session(connection, device).run()
            except (AuthenticationError, EOFError, ConnectionError):
                os._exit(0)  # At once: tearing down a connector can take seconds.

    class Server(socketserver.ForkingTCPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        allow_reuse_address = True
        block_on_close = False

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise CommandError(f"cannot listen on {address[0]} port {address[1]}: {error.strerror}") from None
    with server:
        _prepare(device)
        print(READY, flush=True)
        server.serve_forever()


def _prepare(device: str) -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # CUDA does not survive a fork, and an import may start it. There each process imports for itself.
    if device == "cpu":
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
        _side_module("engine_side").preload()
        gc.freeze()


def _side_module(name: str) -> Any:
    return importlib.import_module(f"nixl_connector.tools.bench.{name}")


class Session:
    """Answers calls. Between them an engine keeps stepping, as long as it has work."""

    def __init__(self, connection: Connection, device: str) -> None:
        self._connection = connection
        self._device = device
        self._side: Any = None

    def run(self) -> None:
        while True:
            try:
                while self._side is not None and not self._connection.poll() and self._side.work():
                    pass
            except Exception as error:
                self._connection.recv_bytes(MAX_MESSAGE_BYTES)
                reply = _failure(error)
            else:
                reply = self._answer(self._connection.recv_bytes(MAX_MESSAGE_BYTES))
            self._connection.send_bytes(msgspec.msgpack.encode(reply))

    def describe(self) -> dict[str, str]:
        cpu_lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = [line.partition(":")[2].strip() for line in cpu_lines if line.startswith("model name")]
        memory_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
        cores = len(os.sched_getaffinity(0))
        hardware = f"{names[0] if names else platform.machine()}, {cores} cores, {memory_gib:.0f} GiB"
        if self._device == "cuda":
            hardware += f", {importlib.import_module('torch').cuda.get_device_name()}"
        versions = [
            f"{name} {importlib.metadata.version(name)}" for name in ("nixl-connector", "vllm", "nixl")
        ]
        return {"device": self._device, "hardware": hardware, "software": ", ".join(versions)}

    def become(self, kind: str, link: str, loopback: bool) -> None:
        os.environ |= ucx_environment(link, self._device, loopback)
        module, class_name = SIDES[kind]
        self._side = getattr(_side_module(module), class_name)()

    def _answer(self, message: bytes) -> Reply:
        try:
            call = msgspec.msgpack.decode(message, type=Call)
            method = getattr(self if self._side is None else self._side, call.method)
            kinds = [kind for name, kind in typing.get_type_hints(method).items() if name != "return"]
            return Reply(method(*map(msgspec.convert, call.args, kinds)))
        except Exception as error:
            return _failure(error)


def _failure(error: Exception) -> Reply:
    traceback.print_exception(error, file=sys.stderr)
    return Reply(error=f"{type(error).__name__}: {error}")
