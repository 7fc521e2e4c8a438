"""Harnesses that publish KV events over ZeroMQ, with recurrent layers for cache entries inside a block."""

import uuid
from contextlib import ExitStack
from unittest import mock

import torch
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import KVEventBatch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from nixl_connector.testing.harness import engine as harness_engine
from nixl_connector.testing.harness import worker as harness_worker
from nixl_connector.testing.harness.config import build_config, layer_spec
from tests.support.subscriber import Subscriber
from tests.with_vllm.media.seeing import seeing_harness


def publishing_harness(role, unit=None, hash_lookahead=0, **options):
    """With a `unit`, every second layer is recurrent, and the forward pass neither writes nor checks KV."""
    endpoint = f"inproc://{uuid.uuid4().hex}"

    def configure(*arguments):
        config = build_config(*arguments)
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint)
        if "num_hash_lookahead_tokens" in vars(config):
            config.num_hash_lookahead_tokens = hash_lookahead
        if unit:
            config.model_config.max_model_len = 128
            cache = config.cache_config
            cache.prefix_match_unit, cache.mamba_block_size, cache.mamba_cache_mode = (
                unit,
                cache.block_size,
                "align",
            )
        return config

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(harness_engine, "build_config", configure))
        if unit:
            patches.enter_context(mock.patch.object(harness_worker, "layer_spec", _hybrid_spec))
            patches.enter_context(mock.patch.object(harness_worker.Worker, "_describe_layers", lambda *_: []))
        engine = seeing_harness(role, **options)
    engine.subscriber = Subscriber(endpoint)
    for _ in range(100):  # A publisher drops what it sends before it has learnt of a subscriber.
        _publish_sentinel(engine)
        if engine.subscriber.receive(0.2) is not None:
            return engine
    raise TimeoutError("the subscriber hears nothing")


def heard(engine):
    """The subscriber, once it has applied all that the engine has published."""
    sentinel = _publish_sentinel(engine)
    while (events := engine.subscriber.receive()) != sentinel:
        for event in events:
            if isinstance(event, dict):
                engine.subscriber.apply(event)
    return engine.subscriber


def _publish_sentinel(engine):
    sentinel = [uuid.uuid4().hex]
    engine.scheduler.kv_event_publisher.publish(KVEventBatch(ts=0.0, events=sentinel))
    return sentinel


def _hybrid_spec(options, layer):
    if layer % 2 == 0:
        return layer_spec(options, layer)
    values = options.block_size * options.model.layer_bytes_per_token // 2
    page = {"block_size": options.block_size, "shapes": ((values,),), "dtypes": (torch.bfloat16,)}
    if hasattr(MambaManager, "layer_config"):
        return MambaManager.layer_config(specs.MambaSpec(**page), enable_prefix_caching=True)
    return specs.MambaSpec(**page, mamba_cache_mode="align")
