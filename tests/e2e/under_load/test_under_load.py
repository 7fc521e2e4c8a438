"""Busy, paused and stuck engines at default settings. `make under-load` has the built-in connector's results.

The bounds on waits are the protocol's own deadlines, with room for a slow host.
"""

import pytest

from nixl_connector.config import Settings
from tests.e2e.fleet import assert_clean, rises
from tests.e2e.under_load import scenarios
from tests.e2e.under_load.scenarios import Served
from tests.e2e.under_load.site import long_step, paused, start

pytestmark = [pytest.mark.engines, pytest.mark.slow]

DEFAULTS = Settings()


@pytest.fixture(scope="module")
def site():
    with start("ours") as started:
        yield started


@pytest.mark.parametrize("router", ["vllm_router", "route"])
@pytest.mark.parametrize("stream", [False, True])
def test_cached_tokens_is_the_prefill_engines_hit(site, router, stream):
    with rises(site.strict.metric("vllm:prompt_tokens_cached_by_source_total", source="p2p"), 2 * 529):
        assert scenarios.usage(site, getattr(site, router), stream=stream) == [0, 320]


def test_a_long_step_on_the_decoder(site):
    assert scenarios.burst_during_a_step(site, site.vllm_router, site.strict, 7) == Served(40, 40, 40)
    assert_clean(site.p, site.strict)


def test_a_long_step_on_the_prefiller_with_both_legs_sent_at_once(site):
    step_s = DEFAULTS.kv_arrival_timeout + 3
    with rises(site.strict.fallbacks(), 0):  # The router would hide one, by sending the leg again.
        assert scenarios.burst_during_a_step(site, site.route, site.p, step_s) == Served(40, 40, 40)
    assert_clean(site.p, site.strict)


@pytest.mark.parametrize(
    ("sickness", "sick", "healthy", "limit_s"),
    [
        (paused, "strict", "lenient", DEFAULTS.kv_lease_duration - 10),
        (paused, "lenient", "strict", DEFAULTS.kv_lease_duration - 10),
        (long_step, "strict", "lenient", DEFAULTS.kv_lease_duration + 10),
        (long_step, "lenient", "strict", DEFAULTS.kv_lease_duration + 10),
    ],
    ids=["paused under fail", "paused under recompute", "hung under fail", "hung under recompute"],
)
def test_a_sick_decoder_starves_no_other_and_loses_no_request(site, sickness, sick, healthy, limit_s):
    sick, healthy = getattr(site, sick), getattr(site, healthy)
    stalled = sick.fallbacks(reason="stalled")
    before = stalled.read()
    bystander, (wait_s, _), own = scenarios.sick_decoder(site, sickness, sick, healthy)
    assert bystander == Served(1, 1, 1) and wait_s < limit_s
    assert own.answered == 22 and 0 < own.with_kv < 22  # P evicts only what it needs.
    assert stalled.read() - before == 22 - own.with_kv
    assert_clean(site.p, sick, healthy)


def test_only_the_first_request_waits_for_a_frozen_prefiller(site):
    d = site.lenient
    with rises(d.fallbacks(reason="timeout"), 1), rises(d.fallbacks(reason="peer_stalled"), 2):
        assert [is_answered for is_answered, _ in scenarios.frozen_prefiller(site)] == [True] * 3
