"""Weight updates without a reset. A harness's forward pass raises if it is given KV of other weights."""

from functools import partial
from unittest import mock

import pytest

from tests.with_vllm.harnesses import (
    PREFILL_LEG,
    early_ticket,
    fallbacks,
    finish,
    hand_off,
    held_writes,
    outcome,
    prefill,
    run_until,
)
from tests.with_vllm.trainer import (
    call,
    change_weights,
    reset,
    update_and_label,
    update_by_reload,
    update_by_transfer,
)

pytestmark = pytest.mark.slow

PROMPT, OTHER = range(100), range(200, 300)
COMPUTED, LOADED = ("length", 0), ("length", len(PROMPT) - 1)
STALE = {"allow_stale_kv": True}


@pytest.fixture(params=[update_and_label, update_by_transfer, update_by_reload])
def update(request):
    return request.param


@pytest.fixture
def pair(start):
    return start("kv_producer", max_batched_tokens=40, max_seqs=8), start("kv_consumer")


def stale_loads(engine):
    return engine.metrics()["vllm:nixl_stale_loads_total"]


@pytest.mark.parametrize("first", [0, 1], ids=["prefill-first", "decode-first"])
def test_a_half_updated_fleet_computes_and_a_whole_one_hands_off(pair, update, first):
    p, d = pair
    assert outcome(hand_off(p, d, PROMPT)) == LOADED
    update(pair[first], 1)
    assert outcome(hand_off(p, d, OTHER)) == COMPUTED
    assert fallbacks(d) == {"weights": 1}
    update(pair[1 - first], 1)
    assert outcome(hand_off(p, d, PROMPT)) == LOADED  # Both had it in their prefix caches.
    leg = finish(p.add([*PROMPT, *OTHER], PREFILL_LEG), p)
    job = finish(d.add([*PROMPT, *OTHER], leg.ticket), p, d)
    assert (leg.local_tokens, job.local_tokens, job.external_tokens) == (96, 96, 103)


def test_a_hold_keeps_the_version_that_computed_it(pair):
    p, d = pair
    tickets = prefill(p, PROMPT), prefill(p, OTHER)
    update_and_label(p, 1)
    assert outcome(finish(d.add(PROMPT, tickets[0]), p, d)) == LOADED
    update_and_label(d, 1)
    assert outcome(finish(d.add(OTHER, tickets[1]), p, d)) == COMPUTED


def test_a_reset_before_the_label_leaves_nothing_stuck(pair):
    for engine in pair:
        change_weights(engine, 1)
        assert reset(engine)
    assert outcome(hand_off(*pair, PROMPT)) == LOADED
    for engine in pair:
        engine.core.set_weight_version("step-1")
    assert outcome(hand_off(*pair, PROMPT)) == LOADED


def test_repeating_a_label_neither_hides_an_update_nor_empties_the_cache(pair):
    p, d = pair
    update_by_transfer(p, 1)
    assert outcome(hand_off(p, d, PROMPT)) == COMPUTED
    p.core.set_weight_version(p.core.get_weight_version())
    assert outcome(hand_off(p, d, OTHER)) == COMPUTED
    assert finish(p.add(PROMPT), p).local_tokens == 96


def test_a_label_of_any_length(pair):
    for engine in pair:
        engine.core.set_weight_version("v" * 100_000)
    assert outcome(hand_off(*pair, PROMPT)) == LOADED
    pair[0].core.set_weight_version("v" * 100_000 + "2")
    assert outcome(hand_off(*pair, OTHER)) == COMPUTED


def test_nothing_moves_between_engines_in_mid_update(pair):
    for engine in pair:
        call(engine, "start_weight_update")
    assert outcome(hand_off(*pair, PROMPT)) == COMPUTED
    for engine in pair:
        call(engine, "finish_weight_update", lambda engine=engine: change_weights(engine, 1))
    assert outcome(hand_off(*pair, PROMPT)) == LOADED


@pytest.mark.parametrize("restore", [update_and_label, update_by_reload])
def test_an_engine_whose_weights_were_zeroed_matches_no_other_until_they_are_back(pair, restore):
    p, d = pair
    call(p, "reset_weights", lambda: change_weights(p, 7))
    assert outcome(hand_off(p, d, PROMPT)) == COMPUTED
    for engine in pair:
        restore(engine, 1)
    assert outcome(hand_off(p, d, PROMPT)) == LOADED


NO_UPDATES = ("init_weights_update_group", "check_weights_changed", "update_sampling_params")


@pytest.fixture
def extension(monkeypatch):
    """Engines that start later are under Dynamo, and have these methods, as from --worker-extension-cls."""
    monkeypatch.setattr("nixl_connector.engine.patches.weights_and_sleep.is_under_dynamo", lambda _: True)
    for name in ("update_weights_from_path", *NO_UPDATES):
        monkeypatch.setattr(f"nixl_connector.testing.harness.worker.Worker.{name}", print, raising=False)


def test_an_extensions_update_counts_and_its_other_calls_do_not(extension, pair):
    p, d = pair
    for name in NO_UPDATES:
        call(p, name)
    assert outcome(hand_off(p, d, PROMPT)) == LOADED
    for engine, expected in ((d, COMPUTED), (p, LOADED)):
        call(engine, "update_weights_from_path", partial(change_weights, engine, 1))
        assert outcome(hand_off(p, d, OTHER if engine is d else PROMPT)) == expected


def test_a_call_for_each_tensor_goes_through_the_cache_only_once(extension, pair):
    from nixl_connector.engine.patches import Blocks

    p, _ = pair
    for _ in range(2):
        assert finish(p.add(PROMPT), p).local_tokens == 0
        with mock.patch.object(Blocks, "cached", autospec=True, side_effect=Blocks.cached) as cached:
            for _ in range(3):
                call(p, "update_weights_from_path")
        assert cached.call_count == 1


def test_an_extensions_call_does_not_end_a_transfer(extension, pair):
    for engine in pair:
        call(engine, "start_weight_update")
        call(engine, "update_weights_from_path")
    assert outcome(hand_off(*pair, PROMPT)) == COMPUTED


def test_elsewhere_an_extensions_calls_do_not_count_and_its_own_label_call_is_made(monkeypatch, start):
    for name in ("update_weights_from_path", "update_weight_version"):
        monkeypatch.setattr(f"nixl_connector.testing.harness.worker.Worker.{name}", print, raising=False)
    p, d, calls = start("kv_producer"), start("kv_consumer"), []
    call(p, "update_weights_from_path")
    assert outcome(hand_off(p, d, PROMPT)) == LOADED
    call(p, "update_weight_version", lambda: calls.append(1), new_version="7")
    assert (bool(calls), p.core.get_weight_version()) == (True, "7")


def test_a_label_can_come_as_an_rpc(pair):
    p, d = pair
    update_by_transfer(p, 1)
    change_weights(d, 1)
    p.core.collective_rpc("update_weight_version", kwargs={"new_version": 7})
    d.core.set_weight_version("7")
    assert (p.core.get_weight_version(), outcome(hand_off(p, d, PROMPT))) == ("7", LOADED)


def test_an_update_that_vllm_refuses_to_start_changes_nothing(pair):
    with pytest.raises(ZeroDivisionError):
        call(pair[0], "start_weight_update", lambda: 1 / 0)
    assert outcome(hand_off(*pair, PROMPT)) == LOADED


def test_a_prefill_that_runs_through_an_update_reaches_no_one(p, d):
    leg = p.add(PROMPT, PREFILL_LEG)
    p.step()
    for engine in (p, d):
        update_and_label(engine, 1)
    ticket = finish(leg, p).ticket
    assert outcome(finish(d.add(PROMPT, ticket), p, d)) == COMPUTED
    # Had its later blocks been cached, they would now be found behind fresh ones.
    finish(p.add(PROMPT[:33]), p)
    assert finish(p.add(PROMPT), p).local_tokens == 32


@pytest.mark.parametrize("updated", [0, 1], ids=["prefill", "decode"])
def test_an_update_while_a_load_follows_the_prefill(p, d, updated):
    leg, job = p.add(PROMPT, PREFILL_LEG), d.add(PROMPT, early_ticket(p))
    p.step()
    run_until(lambda: d.used_blocks, d)
    update_and_label((p, d)[updated], 1)
    assert outcome(finish(job, p, d)) == COMPUTED
    assert fallbacks(d) == {"weights": 1}
    finish(leg, p)


def test_an_update_with_writes_on_the_wire_or_just_landed(pair):
    p, d = pair
    landed, ticket = d.add(PROMPT, prefill(p, PROMPT)), prefill(p, OTHER)
    run_until(lambda: d.scheduler.finished_recving_kv_req_ids, p, d)
    update_and_label(d, 1)
    assert outcome(finish(landed, d)) == COMPUTED
    d.core.set_weight_version(p.core.get_weight_version())
    with held_writes(p) as claims:
        job = d.add(OTHER, ticket)
        run_until(claims, d)
        update_and_label(d, 2)
    assert outcome(finish(job, p, d)) == COMPUTED
    assert fallbacks(d) == {"weights": 2}


def test_a_reset_makes_a_request_that_ran_through_an_update_whole_again(p, d):
    leg = p.add(PROMPT, PREFILL_LEG, cache_salt="tenant")
    p.step()
    for engine in (p, d):
        update_and_label(engine, 1)
        assert reset(engine)
    assert outcome(finish(d.add(PROMPT, finish(leg, p).ticket, cache_salt="tenant"), p, d)) == LOADED
    assert finish(p.add(PROMPT, cache_salt="tenant"), p).local_tokens == 96


def test_allow_stale_kv_keeps_such_kv_and_counts_it(start):
    p, d = start("kv_producer", STALE), start("kv_consumer", STALE)
    finish(p.add(PROMPT), p)
    ticket = prefill(p, OTHER)
    for engine in (p, d):
        engine.core.set_weight_version("step-1")
    assert (outcome(finish(d.add(OTHER, ticket), p, d)), stale_loads(d)) == (LOADED, 1)
    assert (outcome(hand_off(p, d, range(400, 500))), stale_loads(d)) == (LOADED, 1)
    leg = finish(p.add(PROMPT, PREFILL_LEG), p)
    assert leg.local_tokens == 96
    assert (outcome(finish(d.add(PROMPT, leg.ticket), p, d)), stale_loads(d)) == (LOADED, 2)
    assert reset(p) and reset(d)
    finish(p.add(PROMPT), p)
    assert (outcome(hand_off(p, d, PROMPT)), stale_loads(d)) == (LOADED, 2)


def test_a_lenient_prefill_engine_cannot_pass_a_stale_hit_to_a_strict_decoder(start):
    p, d = start("kv_producer", STALE), start("kv_consumer")
    finish(p.add(PROMPT), p)
    p.controls.check = False
    for engine in (p, d):
        update_and_label(engine, 1)
    assert outcome(hand_off(p, d, PROMPT)) == COMPUTED
    assert outcome(hand_off(p, d, OTHER)) == LOADED


@pytest.mark.parametrize("is_renamed", [False, True])
def test_workers_that_lend_the_cache_to_an_update_are_found_again(start, monkeypatch, is_renamed):
    """From 0.34 they register it anew without a handshake."""
    from nixl_connector.engine import patches

    listen = patches.listen_to_commands

    def with_extensible_cache(engine, listener):
        with monkeypatch.context() as patch:
            config = engine.core.vllm_config.cache_config
            patch.setattr(config, "enable_extensible_kv_cache", True, raising=False)
            if is_renamed:
                patch.setattr("vllm.__version__", "0.36.0")
                patch.delattr(config, "enable_extensible_kv_cache")
                patch.delattr(type(config), "enable_extensible_kv_cache", raising=False)
            listen(engine, listener)

    monkeypatch.setattr(patches, "listen_to_commands", with_extensible_cache)
    p, d = start("kv_producer"), start("kv_consumer")
    assert outcome(hand_off(p, d, PROMPT)) == LOADED
    for engine in (p, d):
        assert reset(engine)
        call(engine, "start_weight_update", engine.workers[0].connector.unregister_kv_caches)
        call(engine, "update_weights")
        call(engine, "finish_weight_update", engine.workers[0].connector.restore_kv_caches)
    assert outcome(hand_off(p, d, PROMPT)) == LOADED


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_lora_reloaded_in_place_is_an_update_of_that_lora(pair, tmp_path, on_disk):
    from vllm.lora.request import LoRARequest

    def load(engine, content, inplace=True):
        if on_disk:
            (tmp_path / "adapter_model.safetensors").write_text(content)
        for worker in engine.workers:
            worker.add_lora, worker.list_loras = lambda _: True, lambda: {1}
        engine.core.add_lora(LoRARequest("policy", 1, str(tmp_path), load_inplace=inplace))

    def with_lora(prompt):
        ticket = prefill(p, prompt, lora_request=lora)
        return outcome(finish(d.add(prompt, ticket, lora_request=lora), p, d))

    (p, d), lora = pair, LoRARequest("policy", 1, str(tmp_path))
    load(p, "old"), load(d, "old"), load(d, "old", inplace=False)
    assert with_lora(PROMPT) == LOADED
    load(d, "new")
    assert with_lora(PROMPT) == COMPUTED
    assert outcome(hand_off(p, d, OTHER)) == LOADED
    load(p, "new")
    assert finish(p.add(PROMPT, lora_request=lora), p).local_tokens == 0
    assert with_lora(range(400, 500)) == LOADED


def adapter_in(folder, content, adapter_id):
    from vllm.lora.request import LoRARequest

    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_text(content)
    return LoRARequest("policy", adapter_id, str(folder))


def hand_off_with(p, d, prompt, on_p, on_d):
    return outcome(finish(d.add(prompt, prefill(p, prompt, lora_request=on_p), lora_request=on_d), p, d))


@pytest.mark.parametrize(("content", "expected"), [("same", LOADED), ("other", COMPUTED)])
def test_an_adapter_is_its_content_wherever_and_whenever_it_was_loaded(pair, tmp_path, content, expected):
    (p, d), on_d = pair, adapter_in(tmp_path / "d", "same", 7)
    for worker in d.workers:
        worker.add_lora, worker.list_loras = lambda _: True, set
    d.core.add_lora(on_d)  # P first meets it in the request.
    assert hand_off_with(p, d, PROMPT, adapter_in(tmp_path / "p", content, 1), on_d) == expected


def test_an_adapter_that_was_unloaded_is_read_again_at_its_next_use(pair, tmp_path):
    p, d = pair
    on_p, on_d = (adapter_in(tmp_path / side, "old", 1) for side in "pd")
    assert hand_off_with(p, d, PROMPT, on_p, on_d) == LOADED
    for worker in p.workers:
        worker.remove_lora = lambda _: True
    p.core.remove_lora(1)
    assert hand_off_with(p, d, OTHER, adapter_in(tmp_path / "p", "new", 1), on_d) == COMPUTED


def test_adapters_without_local_files_must_have_one_path(pair):
    from vllm.lora.request import LoRARequest

    one, other = (LoRARequest("policy", 1, f"acme/{name}") for name in ("one", "other"))
    assert hand_off_with(*pair, PROMPT, one, one) == LOADED
    assert hand_off_with(*pair, OTHER, one, other) == ("error", 0)


@pytest.mark.parametrize("resets", [False, True])
def test_a_request_that_queues_across_a_reload_gives_no_kv_to_the_new_adapter(pair, tmp_path, resets):
    p, _ = pair
    queued = p.add(PROMPT, lora_request=adapter_in(tmp_path, "old", 1))
    later = p.add(PROMPT, lora_request=adapter_in(tmp_path, "new", 2))
    assert not resets or reset(p)
    assert (finish(queued, p).local_tokens, finish(later, p).local_tokens) == (0, 0)
    assert finish(p.add(PROMPT, lora_request=later.request.lora_request), p).local_tokens == 96
