"""One Ray node that runs launch/ray-serve.yaml with a tiny SmolVLM, and a lone engine to compare it with."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from nixl_connector.tools import client, process
from tests.e2e.fleet import Client, Spec, fleet, fork_server, scratch
from tests.platforms import harness
from tests.platforms.ray import bucket
from tests.support import models
from tests.support.installs import LAUNCH

VLLM = "0.34.0"  # The one that ray[llm] pins.
MODEL = "my-model"
METRICS_PORT = 8080
TOKEN = secrets.token_hex(32)  # Ray's own, which its metrics need too.
START_TIMEOUT_S = 900
ENGINE_ARGUMENTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 512,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 20_000_000,
    "mm_processor_kwargs": {"do_image_splitting": False, "size": {"longest_edge": 512}},
    "limit_mm_per_prompt": {"image": 1},
    "skip_mm_profiling": True,
    "enable_lora": True,
}


class RayServe(Client):
    def __init__(self, env, broadcasts, adapters):
        super().__init__("http://127.0.0.1:8000")
        self.env, self.broadcasts, self.adapters = env, broadcasts, adapters

    def ask(self, body, path="/v1/completions"):
        return self.post(path, {"model": MODEL} | body)

    def broadcast(self, side, method, /, **arguments):
        print(json.dumps([f"{side}:{MODEL}", method, arguments]), file=self.broadcasts.stdin, flush=True)
        return self.next_results()

    def next_results(self):
        answer = next((line for line in self.broadcasts.stdout if line.startswith("results:")), None)
        assert answer, "the deployment or the call has failed, and the captured stderr says why"
        return json.loads(answer.removeprefix("results:"))

    def metrics_page(self):
        url = f"http://{harness.ADDRESS}:{METRICS_PORT}/metrics"
        return client.fetch(url, None, {"Authorization": f"Bearer {TOKEN}"})

    def loaded_tokens(self):
        name = "ray_vllm_prompt_tokens_by_source_total"
        return client.total(self.metrics_page(), name, source="external_kv_transfer")

    def fallbacks(self, reason):
        return client.total(self.metrics_page(), "ray_vllm_nixl_fallbacks_total", reason=reason)


def recipe():
    """With a tiny model, and with the options of Ray's that bear on a hand-off."""
    config = yaml.safe_load((LAUNCH / "ray-serve.yaml").read_text())
    for side in config["applications"][0]["args"].values():
        side["model_loading_config"]["model_source"] = str(models.build_seeing(scratch()))
        side["engine_kwargs"] |= ENGINE_ARGUMENTS
        side["deployment_config"]["health_check_timeout_s"] = 120
        side["lora_config"] = {"dynamic_lora_loading_path": "s3://anonymous@adapters"}
        side["experimental_configs"] = {"pd_tokenize_once": True, "_prewarm_prefill_decode": True}
    return config


def node_environment(s3_url):
    env = os.environ | harness.environment("ray", VLLM)
    del env["CUDA_VISIBLE_DEVICES"]  # Ray would count its GPUs by that.
    return env | {
        "NIXL_CONNECTOR_SECRET": secrets.token_hex(32),
        "VLLM_HOST_IP": harness.ADDRESS,  # vLLM finds none where there is no default route.
        "RAY_AUTH_TOKEN": TOKEN,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # The stand-in needs it to stay empty.
        "RAY_metrics_report_interval_ms": "500",
        "AWS_ENDPOINT_URL": s3_url,
        "AWS_EC2_METADATA_DISABLED": "true",
        # The rest lets a small and busy host start it all.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_agent_register_timeout_ms": "300000",
        "RAY_raylet_start_wait_time_s": "300",
        "RAY_worker_register_timeout_seconds": "300",
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    }


@pytest.fixture(scope="session")
def ray(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    (config := folder / "serve.yaml").write_text(yaml.safe_dump(recipe()))
    Path("/tmp/ray").mkdir(exist_ok=True)  # Ray keeps its cache of adapters there, whatever it is told.
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/tmp/ray"], check=True)
    with ExitStack() as stack:
        env = node_environment(stack.enter_context(bucket.serving(folder)))

        def start(name, words, when_ready):
            server = process.Server(name, words.split(), url="", log=folder / f"{name}.log", env=env)
            stack.callback(process.stop, [server], grace_s=0)
            server.is_healthy = lambda: when_ready in server.log.read_text()
            process.wait_healthy([server], START_TIMEOUT_S)

        node = f"--node-ip-address {harness.ADDRESS} --metrics-export-port {METRICS_PORT}"
        resources = "--num-cpus 6 --num-gpus 2 --object-store-memory 200000000"
        head = f"ray start --head --block --include-dashboard false {node} {resources}"
        start("node", head, "Ray runtime started")
        start("serve", f"serve run {config}", "Submitted deploy config")
        command, pipe = [sys.executable, "-m", "tests.platforms.ray.broadcasts"], subprocess.PIPE
        broadcasts = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)
        stack.callback(broadcasts.kill)
        served = RayServe(env, broadcasts, folder / "adapters")
        fork_server(VLLM)  # For the lone engine, while the replicas start.
        served.next_results()
        yield served


@pytest.fixture(scope="session")
def lone():
    flags = {f"--{name.replace('_', '-')}": value for name, value in ENGINE_ARGUMENTS.items()}
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with fleet(Spec(None, flags=flags, env=env, model=models.build_seeing(scratch()), vllm=VLLM)) as (
        engine,
    ):
        yield engine
