"""Each thing that can happen to a fleet fires its alerts and no other, by `promtool test rules`.

The series are made up, with a sample each minute. Other tests hold their names to engines and the router.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import accumulate

import pytest

from tests.support.monitoring import ALERTS, alert_names, promtool

pytestmark = pytest.mark.slow

BEFORE_MINUTES = 40  # For which the fleet is healthy.
REQUESTS = 600  # A minute, to each decode engine.
STATES = ("up", "draining", "failing", "down", "silent", "stuck")


@dataclass(frozen=True)
class Fleet:
    """What a fleet does in one minute. A name's first letter is its side."""

    targets: str = "p1 p2 d1 d2 r1"  # Without r1, the router is one that has none of our series.
    down: str = ""
    prompt_tokens: int = 1000
    cached_tokens: int = 0
    computed: dict = field(default_factory=dict)  # By decode engine: the share of prompts that load nothing.
    without_prefill: str = ""  # The reason that the router gives for those.
    states: dict = field(default_factory=dict)
    failed: dict = field(default_factory=dict)  # By prefill engine: the share of loads.
    wait_s: dict = field(default_factory=dict)  # By prefill engine.
    more: dict = field(default_factory=dict)  # Values that replace those below, by series.

    def samples(self):
        """Gauges have their value, and counters their rise."""
        found = {}
        for name in self.targets.split():
            side = {"p": "prefill", "d": "decode", "r": "router"}[name[0]]
            series = {"up": int(name not in self.down)}
            if series["up"]:
                own = getattr(self, f"{side}_series")(name)
                series |= own | {key: value for key, value in self.more.items() if key in own}
            for key, value in series.items():
                metric, _, labels = key.partition(" ")
                labels = {"job": "fleet", "instance": name, "side": side} | dict(
                    label.split("=") for label in labels.split()
                )
                found[metric, ",".join(f'{label}="{text}"' for label, text in labels.items())] = value
        return found

    def prefill_series(self, name):
        return {
            "vllm:prompt_tokens_by_source_total source=local_compute": REQUESTS * self.prompt_tokens,
            "vllm:time_to_first_token_seconds_count": REQUESTS,
            "vllm:nixl_num_kv_expired_reqs_total": 0,
            "vllm:nixl_evicted_holds_total": 0,
        }

    def decode_series(self, name):
        loads = REQUESTS * (1 - self.computed.get(name, 0))
        uncached = self.prompt_tokens - self.cached_tokens
        loaded_tokens = loads * (uncached - 1)
        series = {
            "vllm:prompt_tokens_by_source_total source=local_compute": REQUESTS * uncached - loaded_tokens,
            "vllm:prompt_tokens_by_source_total source=local_cache_hit": REQUESTS * self.cached_tokens,
            "vllm:prompt_tokens_by_source_total source=external_kv_transfer": loaded_tokens,
            "vllm:time_to_first_token_seconds_count": REQUESTS,
            "vllm:nixl_bytes_transferred_count": loads,
            "vllm:nixl_phase_seconds_bucket phase=exposed le=0.5": loads,
            "vllm:nixl_phase_seconds_bucket phase=exposed le=1.0": loads,
            "vllm:nixl_phase_seconds_bucket phase=exposed le=+Inf": loads,
            "vllm:nixl_quarantined_blocks": 0,
        }
        series |= {f"vllm:nixl_fallbacks_total reason={why}": 0 for why in ("timeout", "reset", "checksum")}
        series |= {f"vllm:nixl_dropped_messages_total reason={why}": 0 for why in ("handshake", "repeated")}
        for peer in ("p1", "p2"):
            loaded = loads / 2 * (1 - self.failed.get(peer, 0))
            series[f"vllm:nixl_peer_loads_total peer={peer} result=loaded"] = loaded
            series[f"vllm:nixl_peer_loads_total peer={peer} result=failed"] = loads / 2 - loaded
            series[f"vllm:nixl_peer_exposed_seconds_total peer={peer}"] = loaded * self.wait_s.get(peer, 0.01)
        return series

    def router_series(self, name):
        series = {f"nixl_router_requests_total status={status}": 0 for status in (400, 502)}
        series["nixl_router_requests_total status=200"] = 2 * REQUESTS
        series |= {"nixl_router_cut_streams_total": 0, "nixl_router_engine_list_stale": 0}
        for reason in ("short_prompt", "needs_whole_prompt", "no_prefill_engine"):
            share = sum(self.computed.values()) * (reason == self.without_prefill)
            series[f"nixl_router_without_prefill_total reason={reason}"] = REQUESTS * share
        for engine in set(self.targets.split()) - {name}:
            for state in STATES:
                is_so = state == self.states.get(engine, "up")
                series[f"nixl_router_engine_state side=its url={engine} state={state}"] = int(is_so)
        return series


def input_series(minutes):
    by_series = defaultdict(dict)
    for minute, fleet in enumerate(minutes):
        for series, value in fleet.samples().items():
            by_series[series][minute] = value
    for (metric, labels), values in by_series.items():
        if metric.endswith(("_total", "_count", "_bucket")):
            values = dict(zip(values, accumulate(values.values()), strict=True))
        gaps = {minute + 1: "stale" for minute in values}
        words = [str(values.get(minute, gaps.get(minute, "_"))) for minute in range(len(minutes))]
        yield {"series": f"{metric}{{{labels}}}", "values": " ".join(words)}


def lasting(**changes):
    return [Fleet(**changes)] * 20


def adding(series, value):
    return lasting(more={series: value})


ALL_ON_D = {"d1": 1, "d2": 1}
STOCK_ROUTER = Fleet(targets="p1 p2 d1 d2")
# Each has the minutes that follow a healthy start, and what fires at their end, as alert:where.
FAULTS = {
    "every P is dead": (
        lasting(down="p1 p2", computed=ALL_ON_D, without_prefill="no_prefill_engine"),
        "KvSideDown:prefill KvEngineDown:p1 KvEngineDown:p2 KvRouterWithoutPrefill:no_prefill_engine "
        "KvPromptsComputedOnDecode:d1 KvPromptsComputedOnDecode:d2",
    ),
    "one D computes its prompts": (lasting(computed={"d2": 1}), "KvPromptsComputedOnDecode:d2"),
    "D computes what its cache lacks": (
        lasting(computed={"d1": 1}, cached_tokens=950),
        "KvPromptsComputedOnDecode:d1",
    ),
    "a few skips by choice hide no fault": (
        lasting(computed={"d1": 1}, more={"nixl_router_without_prefill_total reason=short_prompt": 60}),
        "KvPromptsComputedOnDecode:d1",
    ),
    "an engine is dead": (lasting(down="d2"), "KvEngineDown:d2"),
    "an engine has been dead for hours": (lasting(down="d2") * 7, "KvEngineDown:d2"),
    "a new engine never answers": (lasting(targets="p1 p2 p3 d1 d2 r1", down="p3") * 2, "KvEngineDown:p3"),
    "a pod vanishes": (lasting(targets="p1 d1 d2 r1"), "KvEnginesMissing:prefill"),
    "a side vanishes": (lasting(targets="p1 p2 r1"), "KvSideDown:decode"),
    "the fleet vanishes": (lasting(targets=""), "KvSideDown:prefill KvSideDown:decode KvSideDown:router"),
    "the router is dead": (lasting(down="r1"), "KvSideDown:router KvEngineDown:r1"),
    "an engine is stuck behind a live /health": (lasting(states={"p1": "stuck"}), "KvEngineLeftOut:p1"),
    "a failing engine is let back in now and then": (
        [Fleet(states={"d1": state}) for state in ("failing", "down", "failing", "up") * 5],
        "KvEngineLeftOut:d1",
    ),
    "the engines file has a typo": (adding("nixl_router_engine_list_stale", 1), "KvEngineListStale:r1"),
    "requests fail": (adding("nixl_router_requests_total status=502", 30), "KvRequestsFailing:fleet"),
    "streams are cut": (adding("nixl_router_cut_streams_total", 30), "KvRequestsFailing:fleet"),
    "one peer's loads fail": (lasting(failed={"p2": 0.15}), "KvPeerFailing:p2"),
    "one peer is slow": (lasting(wait_s={"p1": 0.2}), "KvPeerSlow:p1"),
    "hand-offs time out": (
        adding("vllm:nixl_fallbacks_total reason=timeout", 12),
        "KvHandOffsFailing:d1 KvHandOffsFailing:d2",
    ),
    "one checksum fails": (
        [Fleet(more={"vllm:nixl_fallbacks_total reason=checksum": 1}), Fleet()],
        "KvWrongBytes:d1 KvWrongBytes:d2",
    ),
    "holds expire": (
        adding("vllm:nixl_num_kv_expired_reqs_total", 12),
        "KvNeverClaimed:p1 KvNeverClaimed:p2",
    ),
    "every transfer is slow": (
        adding("vllm:nixl_phase_seconds_bucket phase=exposed le=0.5", 0),
        "KvTransfersSlow:d1 KvTransfersSlow:d2",
    ),
    "blocks stay in quarantine": (
        adding("vllm:nixl_quarantined_blocks", 3),
        "KvBlocksQuarantined:d1 KvBlocksQuarantined:d2",
    ),
    "strangers call": (
        adding("vllm:nixl_dropped_messages_total reason=handshake", 12),
        "KvSideChannelStrangers:d1 KvSideChannelStrangers:d2",
    ),
}
# Nothing may fire at any time.
NO_FAULTS = {
    "all is well": lasting(),
    "prompts are so short that the last token is much of them": lasting(prompt_tokens=3),
    "D has nearly all of each prompt cached": lasting(cached_tokens=998),
    "short prompts skip P": lasting(computed=ALL_ON_D, prompt_tokens=50, without_prefill="short_prompt"),
    "an evaluation asks for prompt_logprobs": lasting(
        computed={"d1": 1}, without_prefill="needs_whole_prompt"
    ),
    "a few prompts are computed on D": lasting(computed={"d1": 0.1}),
    "a new engine loads its model": lasting(targets="p1 p2 p3 d1 d2 r1", down="p3"),
    "an engine drains": lasting(states={"d1": "draining"}),
    "an engine fails for two minutes and is removed": [
        *[Fleet(states={"d2": "down"}, down="d2")] * 2,
        *lasting(targets="p1 p2 d1 d3 r1"),
    ],
    "a pod is replaced once its GPU is free": [
        *[Fleet(targets="p1 p2 d1 r1")] * 2,
        *[Fleet(targets="p1 p2 d1 d3 r1", down="d3")] * 10,
        *lasting(targets="p1 p2 d1 d3 r1"),
    ],
    "a pod's successor starts on a spare GPU": [
        *[Fleet(targets="p1 p2 d1 d2 d3 r1", down="d3")] * 6,
        *lasting(targets="p1 p2 d1 d3 r1"),
    ],
    "DNS fails for a while": [Fleet(more={"nixl_router_engine_list_stale": 1})] * 5,
    "clients send bad requests": adding("nixl_router_requests_total status=400", 300),
    "a few loads fail": lasting(failed={"p2": 0.02}),
    "one peer is slower, but quick enough": lasting(wait_s={"p1": 0.05}),
    "all peers are equally slow": lasting(wait_s={"p1": 0.3, "p2": 0.2}),
    "caches are reset": adding("vllm:nixl_fallbacks_total reason=reset", 60),
    "messages are repeated": adding("vllm:nixl_dropped_messages_total reason=repeated", 60),
    "blocks pass through quarantine": [Fleet(more={"vllm:nixl_quarantined_blocks": 3}), Fleet()] * 10,
}
WHERE = {
    "KvSideDown": "side",
    "KvEnginesMissing": "side",
    "KvEngineLeftOut": "url",
    "KvRequestsFailing": "job",
    "KvRouterWithoutPrefill": "reason",
    "KvPeerFailing": "peer",
    "KvPeerSlow": "peer",
}


def assert_fires(folder, minutes, expected, ever=False):
    """Exactly these alerts fire at the end, or with `ever` at any time."""
    firing = 'ALERTS{alertstate="firing"}'
    everything = f"max_over_time({firing}[1d])" if ever else firing
    samples = [{"value": len(expected.split())}]
    checks = [{"expr": f"count({everything}) or vector(0)", "exp_samples": samples}]
    for alert, where in (word.split(":") for word in expected.split()):
        labels = f'alertstate="firing", alertname="{alert}", {WHERE.get(alert, "instance")}="{where}"'
        checks.append({"expr": f"count(ALERTS{{{labels}}})", "exp_samples": [{"value": 1}]})
    test = {
        "interval": "1m",
        "input_series": list(input_series(minutes)),
        "promql_expr_test": [check | {"eval_time": f"{len(minutes) - 1}m"} for check in checks],
    }
    (folder / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    assert "SUCCESS" in promtool("test", "rules", folder / "test.yaml")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fires_its_alerts(tmp_path, fault):
    minutes, expected = FAULTS[fault]
    assert_fires(tmp_path, [Fleet()] * BEFORE_MINUTES + minutes, expected)


@pytest.mark.parametrize("event", NO_FAULTS)
def test_nothing_else_fires_any(tmp_path, event):
    assert_fires(tmp_path, [Fleet()] * BEFORE_MINUTES + NO_FAULTS[event], "", ever=True)


def test_prompts_computed_on_d_are_seen_behind_any_router(tmp_path):
    healthy = [STOCK_ROUTER] * BEFORE_MINUTES
    assert_fires(tmp_path, healthy, "", ever=True)
    expected = "KvPromptsComputedOnDecode:d1 KvPromptsComputedOnDecode:d2"
    assert_fires(tmp_path, healthy + [replace(STOCK_ROUTER, computed=ALL_ON_D)] * 10, expected)


def test_every_alert_is_fired_by_some_fault():
    fired = {word.partition(":")[0] for _, expected in FAULTS.values() for word in expected.split()}
    assert fired == set(alert_names())
