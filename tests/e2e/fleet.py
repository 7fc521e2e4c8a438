"""Real `vllm serve` engines for tests, and the checks that every hand-off must pass."""

import atexit
import http.client
import json
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from nixl_connector.config import HOST_VARIABLE, PORT_VARIABLE
from nixl_connector.tools import client, host, launcher, process
from tests.support import models, vllms
from tests.support.sharing import SHARING

FORKED_VLLM = str(Path(__file__).with_name("forked_vllm.py"))
START_TIMEOUT_S = 480
LOG_LINES = 60
PREFILL_LEG = {"do_remote_decode": True}
SMALL_STAGING = {"staging_bytes": "16MiB"}  # Quicker to start with, where the path is not the point.
# Such an engine looks for a prefix only where a request says, so it serves other tests as any engine would.
HINTED = SMALL_STAGING | SHARING | {"allowed_peers": ["127.0.0.1"]}
IN_USE = ("kv_cache_usage_perc", "nixl_held_blocks", "nixl_quarantined_blocks", "nixl_staging_used_bytes")
FLAGS = {
    "--served-model-name": "tiny",
    "--dtype": "float32",
    "--enforce-eager": True,
    "--max-model-len": 2048,
    "--gpu-memory-utilization": 0.05,
    "--kv-cache-memory-bytes": 100_000_000,
    "--disable-uvicorn-access-log": True,
}


@cache
def scratch():
    """A folder that lasts as long as this process."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return Path(folder.name)


def model(kind="llama", seed=0):
    return models.build(kind, scratch(), seed)


def random_prompt(length, seed=None):
    """Random tokens, new on each call unless seeded, so that no test hits what another left in a cache."""
    return random.Random(seed).choices(range(100, models.VOCABULARY), k=length)


@cache
def fork_server(version):
    """The socket of a process that has imported this vLLM. It lasts as long as ours."""
    path, log = scratch() / f"{version}.socket", scratch() / f"{version}.log"
    env = host.cpu_environment() | vllms.serving_environment(version)
    command = [sys.executable, "-m", "tests.e2e.fork_server", str(path)]
    server = process.Server(f"the fork server of vLLM {version}", command, url="", log=log, env=env)
    atexit.register(process.stop, [server], grace_s=0)
    server.is_healthy = lambda: "Ready to fork" in log.read_text()
    process.wait_healthy([server], START_TIMEOUT_S)
    assert f"Ready to fork {vllms.folder(version)}/vllm/__init__.py" in log.read_text()
    return str(path)


def arguments(flags):
    """Turns a dict of flags into a command line. A flag that is True takes no value."""
    words = []
    for flag, value in flags.items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        words += [flag] if value is True else [flag, text]
    return words


@dataclass
class Spec:
    """How to start one engine. `flags` override FLAGS. An engine without a role has no connector."""

    role: str | None
    extra: dict = field(default_factory=dict)  # kv_connector_extra_config
    transfer: dict = field(default_factory=dict)  # Other keys of --kv-transfer-config.
    flags: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    model: Path | str | None = None  # The tiny Llama by default.
    vllm: str = vllms.NEWEST
    prefix: tuple = ()  # Put before the command, such as ("ip", "netns", "exec", name).


class HttpError(Exception):
    def __init__(self, status, body):
        super().__init__(f"HTTP {status}: {body}")
        self.status, self.body = status, body


class Client:
    """Sends requests to an engine or a router, through a Unix socket if one is given."""

    def __init__(self, url, unix_socket=None):
        self.url, self.unix_socket = url, unix_socket

    def send(self, path, body=None, headers=None, timeout_s=120):
        """Sends a request and returns the connection, without waiting for an answer."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=timeout_s)
        if self.unix_socket:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(timeout_s)
            connection.sock.connect(str(self.unix_socket))
        headers = {"Content-Type": "application/json", "Connection": "close", **(headers or {})}
        connection.request(
            *(("GET", path) if body is None else ("POST", path, json.dumps(body))), headers=headers
        )
        return connection

    def open(self, path, body=None, **options):
        response = self.send(path, body, **options).getresponse()
        if response.status >= 400:
            raise HttpError(response.status, response.read().decode())
        return response

    def get(self, path):
        return self.post(path, None)

    def post(self, path, body, **options):
        with self.open(path, body, **options) as response:
            return json.loads(response.read() or "null")

    def complete(self, prompt, params=None, headers=None, **fields):
        """Asks for a greedy completion, with token ids and logprobs."""
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 1, "ignore_eos": True}
        body |= {"return_token_ids": True, "kv_transfer_params": params, **fields}
        return self.post("/v1/completions", body, headers=headers)


class Engine(Client):
    """A `vllm serve` that the fork server starts."""

    def __init__(self, spec, name, log_dir):
        self.spec, self.log = spec, log_dir / f"{name}.log"
        self.flags = FLAGS | spec.flags
        if spec.role is not None:
            config = launcher.connector_config(spec.role) | {"kv_connector_extra_config": spec.extra}
            self.flags["--kv-transfer-config"] = config | spec.transfer
            self.flags["--worker-extension-cls"] = "tests.e2e.late_seal.LateSeal"
        if spec.prefix:  # It may be in a network of its own, but the file system is shared.
            self.flags["--uds"] = self.log.with_suffix(".socket")
        env = {"VLLM_FORK_SERVER": fork_server(spec.vllm)} | spec.env
        self.plan = launcher.plan_engine(name, name, str(spec.model or model()), arguments(self.flags), env)
        self.side_port = int(self.plan.env[PORT_VARIABLE])
        super().__init__(self.plan.url, self.flags.get("--uds"))
        self.launch()

    def launch(self):
        """Starts the engine, or starts it again on the same ports. Follow it with `wait_healthy`."""
        if self.unix_socket:
            self.unix_socket.unlink(missing_ok=True)
        self.server = self.plan.start(self.log.parent, [*self.spec.prefix, sys.executable, "-S", FORKED_VLLM])
        self.server.is_healthy = self.is_healthy

    def is_healthy(self):
        try:
            with self.open("/health", timeout_s=2):
                return True
        except (OSError, http.client.HTTPException, HttpError):
            return False

    def ask_workers(self, method, *args):
        return self.post("/collective_rpc", {"method": method, "args": args})["results"]

    def prefill(self, prompt, **fields):
        """Sends the prefill leg, and returns the ticket."""
        return self.complete(prompt, PREFILL_LEG, **{**fields, "max_tokens": 1})["kv_transfer_params"]

    def alone(self, prompt, **fields):
        """The answer with no ticket and, thanks to a salt of its own, no cached block."""
        return self.complete(prompt, **{**fields, "cache_salt": f"alone-{random.random()}"})

    def metrics_page(self):
        with self.open("/metrics") as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return Metric(self, lambda: total(self.metrics_page(), name, **labels))

    @property
    def loaded_tokens(self):
        return self.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    def fallbacks(self, **labels):
        return self.metric("vllm:nixl_fallbacks_total", **labels)

    def flush_metrics(self):
        """Returns once /metrics shows all that the engine had counted before this call.

        It makes an empty connection to each rank's side channel, and waits until that is counted. The
        count takes the longest way of any metric: the control thread's next tick, which also notes its
        gauges, then an engine step, then the API server. Unlike a request, it touches no cache.
        """
        dropped = self.metric("vllm:nixl_dropped_messages_total", reason="handshake")
        before, ranks = dropped.peek(), self.flags.get("--data-parallel-size", 1)
        for port in range(self.side_port, self.side_port + ranks):
            connect = f": >/dev/tcp/{self.plan.env[HOST_VARIABLE]}/{port}"
            subprocess.run([*self.spec.prefix, "bash", "-c", connect], check=True)
        eventually(lambda: dropped.peek() >= before + ranks, True, timeout_s=30)


@dataclass(frozen=True)
class Metric:
    """A figure that an engine publishes some time after it has changed."""

    engine: Engine
    peek: Callable[[], float]  # The last published value. It may be stale.

    def read(self):
        """The present value."""
        self.engine.flush_metrics()
        return self.peek()


def total(page, name, **labels):
    """As `client.total`, but a misspelt name or label is an error, and not a zero."""
    found = [sample.labels for sample in client.samples(page, name)]
    assert any(labels.items() <= one.items() for one in found), f"there is no series {name} with {labels}"
    return client.total(page, name, **labels)


@contextmanager
def fleet(*specs):
    """Starts the engines at once and yields them when healthy. If a test fails, pytest shows their logs."""
    engines = []
    with tempfile.TemporaryDirectory() as logs:
        try:
            for index, spec in enumerate(specs):
                engines.append(Engine(spec, f"{spec.role or 'lone'}-{index}", Path(logs)))
            wait_healthy(*engines)
            yield engines
        finally:
            for engine in engines:
                print(f"--- {engine.log.name}", *telling_lines(engine.log.read_text()), sep="\n")
            process.stop([engine.server for engine in engines], grace_s=0)


@contextmanager
def frozen(engine):
    engine.server.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        engine.server.send_signal(signal.SIGCONT)


def telling_lines(log):
    """The end of a log and, if the engine has died, its first errors, which its shutdown would push out."""
    has_died = re.search("EngineCore (encountered a|failed)", log)
    errors = re.findall(r"^\((?:EngineCore|\w*Worker).* ERROR .*", log, re.MULTILINE) if has_died else []
    return errors[: 2 * LOG_LINES] + log.splitlines()[-LOG_LINES:]


def wait_healthy(*engines):
    """Waits until all answer, and asserts that each is the vLLM that was asked for."""
    process.wait_healthy([engine.server for engine in engines], START_TIMEOUT_S)
    for engine in engines:
        assert engine.get("/version") == {"version": engine.spec.vllm.partition("+")[0]}


def eventually(read, expected, timeout_s=10):
    """Polls until `read` gives `expected`. That shows nothing if it was so before: use `rises` then."""
    deadline = time.monotonic() + timeout_s
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.02)
    assert found == expected, f"{found} is not {expected}"


@contextmanager
def rises(metric, by):
    """Asserts that the metric rises by exactly this much, which may be 0."""
    before = metric.peek()
    yield
    eventually(lambda: metric.peek() - before, by)  # The engine must publish this unprompted.
    found = metric.read() - before
    assert found == by, f"it rose by {found}, not by {by}"


def assert_same(answer, reference, tolerance=2e-3):
    """Compares tokens and logprobs, as a tiny model can give the right text from the wrong KV."""
    assert len(answer["choices"]) == len(reference["choices"])
    for found, expected in zip(answer["choices"], reference["choices"], strict=True):
        assert found["token_ids"] == expected["token_ids"]
        logprobs = expected["logprobs"]["token_logprobs"]
        assert found["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=tolerance)


def assert_clean(*engines, timeout_s=10):
    """Asserts that no engine has a block or a slot in use, by default well before a lease could end."""

    def in_use(engine):
        page = engine.metrics_page()
        return {name: value for name in IN_USE if (value := total(page, f"vllm:{name}"))}

    def really_in_use(engine):
        # A flush wakes the engine, so it comes second: the engine must free its blocks unprompted.
        if found := in_use(engine):
            return found
        engine.flush_metrics()
        return in_use(engine)

    for engine in engines:
        eventually(partial(really_in_use, engine), {}, timeout_s)


def hand_off(prefill, decode, prompt, moved=None, **fields):
    """Sends both legs in turn, and asserts that `moved` tokens, by default all but the last, were loaded."""
    with rises(decode.loaded_tokens, len(prompt) - 1 if moved is None else moved):
        return decode.complete(prompt, prefill.prefill(prompt, **fields), **fields)


def hint(source):
    """The `kv_transfer_params` by which llm-d names the engine that has a prefix."""
    return {"remote_kv_source": {"remote_host": "127.0.0.1", "remote_port": source.side_port}}


def share_prefix(source, asker, prefix, rest, **fields):
    """Returns the asker's answer to both parts, and the tokens that it loaded of the source's prefix."""
    source.complete(prefix, max_tokens=1)
    source.flush_metrics()  # It has taken the step after that request.
    before = asker.loaded_tokens.read()
    answer = asker.complete(prefix + rest, hint(source), **fields)
    return answer, asker.loaded_tokens.read() - before


def hand_off_by_layer(prefill, decode, prompt, **fields):
    """Sends both legs at once. Returns the answer, and the layers that went out before the step's seal."""
    early = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": prefill.side_port}
    prefill.ask_workers("delay_next_seal")
    with rises(decode.loaded_tokens, len(prompt) - 1), ThreadPoolExecutor(1) as pool:
        answer = pool.submit(decode.complete, prompt, early, **fields)
        prefill.prefill(prompt, **fields)
        answer.result()
    by_worker = prefill.ask_workers("layers_before_seal")
    assert all(by_worker), by_worker
    return answer.result(), {layer for layers in by_worker for layer in layers}
