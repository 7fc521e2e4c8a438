"""Real `vllm serve` engines for tests, and the checks that every hand-off must pass."""

import atexit
import http.client
import json
import random
import re
import socket
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from nixl_connector.tools import host, process
from tests.support import models, vllms

FORKED_VLLM = str(Path(__file__).with_name("forked_vllm.py"))
START_TIMEOUT_S = 480
LOG_LINES = 60
PREFILL_LEG = {"do_remote_decode": True}
SMALL_STAGING = {"staging_bytes": "16MiB"}  # Quicker to start with, where the path is not the point.
FLAGS = {
    "--host": "127.0.0.1",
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
    """New on each call unless seeded, so that no test hits what another left in a prefix cache."""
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
    """True is a bare flag, and None leaves one out."""
    words = []
    for flag, value in flags.items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        words += [] if value is None else [flag] if value is True else [flag, text]
    return words


@dataclass
class Spec:
    """`flags` override FLAGS. No role: no connector."""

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


class Engine:
    def __init__(self, spec, log):
        self.spec, self.log = spec, log
        self.port, self.side_port = host.free_port(), host.free_port(4)
        self.flags = FLAGS | {"--port": self.port} | spec.flags
        if spec.role is not None:
            ours = {"kv_connector": "NixlConnector", "kv_connector_module_path": "nixl_connector"}
            config = {**ours, "kv_role": spec.role, "kv_connector_extra_config": spec.extra, **spec.transfer}
            self.flags.setdefault("--kv-transfer-config", config)
        if spec.prefix:  # It may be in a network of its own, but the file system is shared.
            self.flags["--uds"] = log.with_suffix(".socket")
        self.url = f"http://{self.flags['--host']}:{self.port}"
        self.launch()

    def launch(self):
        """Again after a stop, on the same ports. Follow it with `wait_healthy`."""
        if "--uds" in self.flags:
            self.flags["--uds"].unlink(missing_ok=True)
        command = [*self.spec.prefix, sys.executable, "-S", FORKED_VLLM, "serve"]
        command += [str(self.spec.model or model()), *arguments(self.flags)]
        env = {
            "VLLM_FORK_SERVER": fork_server(self.spec.vllm),
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.side_port),
        }
        self.server = process.Server(
            self.log.stem, command, url=self.url, log=self.log, env=env | self.spec.env
        )
        self.server.is_healthy = self.is_healthy

    def send(self, path, body=None, headers=None, timeout_s=120):
        """Returns the connection, without waiting for an answer."""
        connection = http.client.HTTPConnection(self.flags["--host"], self.port, timeout=timeout_s)
        if "--uds" in self.flags:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(timeout_s)
            connection.sock.connect(str(self.flags["--uds"]))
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

    def is_healthy(self):
        try:
            with self.open("/health", timeout_s=2):
                return True
        except (OSError, http.client.HTTPException, HttpError):
            return False

    def get(self, path):
        return self.post(path, None)

    def post(self, path, body, **options):
        with self.open(path, body, **options) as response:
            return json.loads(response.read() or "null")

    def ask_workers(self, method, *args):
        return self.post("/collective_rpc", {"method": method, "args": args})["results"]

    def complete(self, prompt, params=None, headers=None, **fields):
        """Greedy, with token ids and logprobs."""
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 1, "ignore_eos": True}
        body |= {"return_token_ids": True, "kv_transfer_params": params, **fields}
        return self.post("/v1/completions", body, headers=headers)

    def prefill(self, prompt, **fields):
        """The prefill leg. Returns the ticket."""
        return self.complete(prompt, PREFILL_LEG, **{**fields, "max_tokens": 1})["kv_transfer_params"]

    def alone(self, prompt, **fields):
        """The answer with no ticket and, thanks to a salt of its own, no cached block."""
        return self.complete(prompt, **{**fields, "cache_salt": f"alone-{random.random()}"})

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        with self.open("/metrics") as response:
            lines = [line for line in response.read().decode().splitlines() if line.startswith(name)]
        samples = [s for family in text_string_to_metric_families("\n".join(lines)) for s in family.samples]
        assert any(sample.name == name for sample in samples), f"there is no series {name}"
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def loaded_tokens(self):
        return self.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    def fallbacks(self, **labels):
        return self.metric("vllm:nixl_fallbacks_total", **labels)


@contextmanager
def fleet(*specs):
    """Starts all at once, and yields them when healthy. On a failure the end of each log is printed."""
    engines = []
    with tempfile.TemporaryDirectory() as logs:
        try:
            for index, spec in enumerate(specs):
                engines.append(Engine(spec, Path(logs) / f"{spec.role or 'lone'}-{index}.log"))
            wait_healthy(*engines)
            yield engines
        finally:
            for engine in engines:
                print(f"--- {engine.log.name}", *telling_lines(engine.log.read_text()), sep="\n")
            process.stop([engine.server for engine in engines], grace_s=0)


def telling_lines(log):
    """The end of a log and, if the engine has died, its first errors, which its shutdown would push out."""
    has_died = re.search("EngineCore (encountered a|failed)", log)
    errors = re.findall(r"^\((?:EngineCore|\w*Worker).* ERROR .*", log, re.MULTILINE) if has_died else []
    return errors[: 2 * LOG_LINES] + log.splitlines()[-LOG_LINES:]


def wait_healthy(*engines):
    """Also asserts that each is the vLLM that was asked for."""
    process.wait_healthy([engine.server for engine in engines], START_TIMEOUT_S)
    for engine in engines:
        assert engine.get("/version") == {"version": engine.spec.vllm.partition("+")[0]}


def eventually(read, expected, timeout_s=10):
    """Metrics reach the API server a moment after an answer does."""
    deadline = time.monotonic() + timeout_s
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.02)
    assert found == expected, f"{found} is not {expected}"


@contextmanager
def rises(read, by):
    before = read()
    yield
    eventually(lambda: read() - before, by)


def assert_same(answer, reference, tolerance=2e-3):
    """Logprobs too: a tiny model can give the right text from the wrong KV."""
    assert len(answer["choices"]) == len(reference["choices"])
    for found, expected in zip(answer["choices"], reference["choices"], strict=True):
        assert found["token_ids"] == expected["token_ids"]
        logprobs = expected["logprobs"]["token_logprobs"]
        assert found["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=tolerance)


def assert_clean(*engines, timeout_s=10):
    """Well within a lease, no engine has a block or a slot in use."""
    names = ("kv_cache_usage_perc", "nixl_held_blocks", "nixl_quarantined_blocks", "nixl_staging_used_bytes")
    for engine in engines:
        read = lambda engine=engine: {name: engine.metric(f"vllm:{name}") for name in names}  # noqa: E731
        eventually(read, dict.fromkeys(names, 0), timeout_s)


def hand_off(prefill, decode, prompt, moved=None, **fields):
    """Both legs in turn. Asserts that `moved` tokens, by default all but the last, came over the wire."""
    with rises(decode.loaded_tokens, len(prompt) - 1 if moved is None else moved):
        return decode.complete(prompt, prefill.prefill(prompt, **fields), **fields)
