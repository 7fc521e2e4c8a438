"""The series by peer, read as Prometheus would: from one API server's registry, and from several's folder."""

import os
from functools import partial

import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from nixl_connector.engine.peer_series import GONE_S, PeerSeries
from nixl_connector.metrics import MAX_NAMED_PEERS, Metric
from nixl_connector.tools.client import samples, total

LOADS = "vllm:nixl_peer_loads_total"
ENGINES = ["model_name", "engine"], {0: ["tiny", 0], 1: ["tiny", 1]}


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def in_folder(registry, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    MultiProcessCollector(registry)
    return lambda: PeerSeries(Counter, *ENGINES)


@pytest.fixture(params=["one API server", "several"])
def series(request, registry):
    if request.param == "several":
        return request.getfixturevalue("in_folder")()
    return PeerSeries(partial(Counter, registry=registry), *ENGINES)


def page(registry):
    return generate_latest(registry).decode()


def peers(registry):
    return {sample.labels["peer"] for sample in samples(page(registry), LOADS)}


def test_a_peers_series_all_appear_with_its_first_load(series, registry):
    assert peers(registry) == {"other"}
    series.add(Metric.PEER_LOADED, 1, "p:1", 2, now=0)
    series.add(Metric.PEER_LOADED, 1, "p:1", 3, now=0)
    labels = 'engine="1",model_name="tiny",peer="p:1"'
    assert {line for line in page(registry).splitlines() if "p:1" in line and "_total" in line} == {
        f'{LOADS}{{{labels},result="loaded"}} 5.0',
        f'{LOADS}{{{labels},result="failed"}} 0.0',
        f"vllm:nixl_peer_received_bytes_total{{{labels}}} 0.0",
        f"vllm:nixl_peer_exposed_seconds_total{{{labels}}} 0.0",
    }


def test_peers_that_are_gone_make_room_and_the_rest_keep_their_counts(series, registry):
    named = {f"p:{port}" for port in range(MAX_NAMED_PEERS)}
    for port in range(MAX_NAMED_PEERS):
        series.add(Metric.PEER_LOADED, 0, f"p:{port}", 1, now=0)
    series.add(Metric.PEER_LOADED, 0, "p:0", 1, now=1)
    series.add(Metric.PEER_FAILED, 0, "new:1", 1, now=GONE_S - 1)
    assert peers(registry) == named | {"other"}
    assert total(page(registry), LOADS, peer="other", result="failed") == 1

    series.add(Metric.PEER_FAILED, 0, "new:1", 1, now=GONE_S)
    series.add(Metric.PEER_LOADED, 0, "p:0", 1, now=GONE_S)
    assert peers(registry) == named - {"p:1"} | {"other", "new:1"}
    assert '"p:1"' not in page(registry)
    assert [total(page(registry), LOADS, peer=peer) for peer in ("p:0", "p:2", "new:1")] == [3, 1, 1]


def test_the_counts_of_several_api_servers_add_up(in_folder, registry, monkeypatch):
    for pid in (1, 2):
        monkeypatch.setattr(os, "getpid", partial(int, pid))
        in_folder().add(Metric.PEER_FAILED, 0, "p:1", pid, now=0)
    assert total(page(registry), LOADS, peer="p:1", result="failed") == 3
