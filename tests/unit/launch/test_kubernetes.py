"""The manifest, held to the parsers and to the manual's advice. `with_vllm/` has vLLM's own parser."""

import json

import pytest
import yaml

from nixl_connector import cli
from nixl_connector.config import read_settings
from tests.support.manifest import KUBERNETES, command, container, objects, pod, selected_by

SIDES = ["prefill", "decode"]
PODS = [*SIDES, "router"]
CLUSTER_DNS_TTL_S = 30


def after(words, flag):
    return words[words.index(flag) + 1]


def settings(side, **changes):
    config = json.loads(after(command(side, **changes), "--kv-transfer-config"))
    return read_settings(config["kv_connector_extra_config"])


def sleep_s(name):
    program, seconds = container(name)["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep"
    return int(seconds)


def pods_behind(headless_service):
    spec = objects("Service")[headless_service]["spec"]
    assert spec["clusterIP"] == "None" and not spec.get("publishNotReadyAddresses")
    return selected_by(spec["selector"])


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(("changes", "shares"), [({}, False), ({"SHARE_PREFIXES": "true"}, True)])
def test_one_value_makes_the_engines_share_prefixes(side, changes, shares):
    assert settings(side, **changes).share_prefixes is shares
    (peers,) = settings(side).prefix_peers
    assert pods_behind(peers.host) == SIDES
    assert {"name": "side-channel", "containerPort": peers.port} in container(side)["ports"]


def test_the_router_follows_each_side_by_its_service():
    program, *words = command("router")
    assert (program, cli.parse(words).host) == ("nixl-connector", "0.0.0.0")
    for side in SIDES:
        assert after(words, f"--{side}") == f"dns+{side}.llm.svc:{after(command(side), '--port')}"
        assert pods_behind(side) == [side]


@pytest.mark.parametrize("name", PODS)
def test_a_pod_is_not_killed_while_it_finishes_its_requests(name):
    shutdown_s = int(after(command(name), "--shutdown-timeout"))
    assert pod(name)["spec"]["terminationGracePeriodSeconds"] > sleep_s(name) + shutdown_s


@pytest.mark.parametrize("side", SIDES)
def test_an_engine_outlasts_its_address_and_its_holds(side):
    assert sleep_s(side) > CLUSTER_DNS_TTL_S
    assert int(after(command(side), "--shutdown-timeout")) > settings(side).kv_lease_duration


@pytest.mark.parametrize("name", PODS)
def test_one_pod_is_left_during_an_update_or_the_drain_of_a_node(name):
    spec, budget = objects("Deployment")[name]["spec"], objects("PodDisruptionBudget")[name]["spec"]
    update = spec["strategy"]["rollingUpdate"]
    assert selected_by(budget["selector"]["matchLabels"]) == [name]
    assert spec["replicas"] > budget["maxUnavailable"] >= max(1, update["maxUnavailable"])
    assert name == "router" or update["maxSurge"] == 0  # A surge would wait for a spare GPU.


def test_only_engines_reach_more_than_the_http_port_of_an_engine():
    policy = objects("NetworkPolicy")["engines"]["spec"]
    assert selected_by(policy["podSelector"]["matchLabels"]) == SIDES
    every_port, http = policy["ingress"]
    assert every_port == {"from": [{"podSelector": policy["podSelector"]}]}
    assert [http["ports"]] * 2 == [[{"port": int(after(command(side), "--port"))}] for side in SIDES]
    assert selected_by(http["from"][0]["podSelector"]["matchLabels"]) == ["router"]


def test_only_the_variant_for_rdma_adds_a_capability():
    assert not any("capabilities" in container(name)["securityContext"] for name in PODS)
    engines, config_map = yaml.safe_load((KUBERNETES / "rdma/kustomization.yaml").read_text())["patches"]
    assert engines["target"]["name"].split("|") == SIDES
    (patch,) = yaml.safe_load(engines["patch"])["spec"]["template"]["spec"]["containers"]
    assert patch["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"]}
    for side in SIDES:
        assert container(side)["name"] == patch["name"]
        assert settings(side, **yaml.safe_load(config_map["patch"])["data"]).min_bandwidth_gbps > 0


@pytest.mark.parametrize("name", PODS)
def test_every_pod_is_scraped_with_its_side(name):
    monitor = yaml.safe_load((KUBERNETES / "prometheus-operator/pod-monitor.yaml").read_text())["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    (side,) = endpoint["relabelings"]
    label = side["sourceLabels"][0].removeprefix("__meta_kubernetes_pod_label_")
    assert selected_by(monitor["selector"]["matchLabels"] | {label: name}) == [name]
    port = {"name": endpoint["port"], "containerPort": int(after(command(name), "--port"))}
    assert port in container(name)["ports"]
