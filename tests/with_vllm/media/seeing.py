"""A harness that takes images and has a drafter. vLLM's own `EncoderRunner` gathers, and raises on a miss."""

import random
import zlib
from contextlib import ExitStack
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.multimodal import inputs
from vllm.v1.core.sched import scheduler as scheduling
from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

from nixl_connector.engine import patches
from nixl_connector.engine.scheduler import NixlConnectorScheduler
from nixl_connector.testing.harness.forward import Forward
from nixl_connector.testing.harness.values import next_token, prefix_tags
from tests.with_vllm.harnesses import harness

PLACEHOLDER = 7
IMAGE_TOKENS = 12
HAS_OLDER_RUNNER = hasattr(VllmConfig, "use_v2_model_runner")


def image(name, offset, **fields):
    """`fields` replace the pixels: each gives a value, and whether vLLM keeps it on the CPU."""
    data = {
        key: inputs.MultiModalFieldElem(
            torch.tensor(value), inputs.MultiModalBatchedField(keep_on_cpu=on_cpu)
        )
        for key, (value, on_cpu) in (fields or {"pixels": ([1.0], False)}).items()
    }
    position = inputs.PlaceholderRange(offset, IMAGE_TOKENS)
    return inputs.MultiModalFeatureSpec(inputs.MultiModalKwargsItem(data), "image", name, position)


def compose(*parts):
    """The fields of a request, from runs of token ids and names of images."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, str):
            images.append(image(part, len(tokens)))
        tokens += [PLACEHOLDER] * IMAGE_TOKENS if isinstance(part, str) else part
    return {"prompt": tokens, "mm_features": images}


def made_up(request, identifier=None):
    """As Dynamo gives it to a decode engine. Without `identifier`, the images keep their own."""
    embeddings = [[2048.0] * 4] * IMAGE_TOKENS
    images = [
        image(identifier or item.identifier, item.mm_position.offset, image_embeds=(embeddings, False))
        for item in request["mm_features"]
    ]
    return request | {"mm_features": images}


def as_seen(tokens, images):
    """With each image in place of its placeholders, so that the harness's KV depends on it."""
    tokens = list(tokens)
    for item in images:
        at = item.mm_position.offset
        tokens[at : at + IMAGE_TOKENS] = [zlib.crc32(item.identifier.encode())] * IMAGE_TOKENS
    return tokens


def right_answer(job, real=None):
    """`real` is the request as the client sent it, if the job's is not."""
    tokens = as_seen(job.request.prompt_token_ids, real["mm_features"] if real else job.request.mm_features)
    for _ in range(job.request.max_tokens):
        tokens.append(next_token(prefix_tags(tokens, 0)))
    return tokens[job.request.num_prompt_tokens :]


def seeing_harness(
    role, *, room=4, policy="fcfs", drafts=0, older_runner=False, guarded=True, dynamo=False, **options
):
    """`room` is how many images the encoder cache holds."""
    slots = room * IMAGE_TOKENS
    budget = SimpleNamespace(encoder_compute_budget=slots, encoder_cache_size=slots, mm_max_toks_per_item={})
    as_if = {
        "num_speculative_tokens": drafts,
        "num_scheduled_spec_tokens": drafts,
        "num_lookahead_tokens": drafts,
        "num_prefill_lookahead_tokens": min(drafts, 1),
        "use_v2_model_runner": not older_runner,
    }

    def build_seeing(scheduler, build, vllm_config, *arguments, **keywords):
        vllm_config.scheduler_config.policy = policy
        vllm_config.additional_config = {"consolidator_endpoints": None} if dynamo else {}
        with ExitStack() as stack:
            patch = lambda *target: stack.enter_context(mock.patch.object(*target))  # noqa: E731
            patch(scheduling, "MultiModalBudget", lambda *_: budget)
            patch(type(vllm_config.model_config), "supports_multimodal_inputs", True)
            for name in as_if.keys() & set(dir(VllmConfig)):
                patch(VllmConfig, name, as_if[name])
            if not guarded:
                patch(patches, "guard_encoder", lambda _: None)
            build(scheduler, vllm_config, *arguments, **keywords)

    with ExitStack() as stack:
        for owner in (scheduling.Scheduler, NixlConnectorScheduler):
            seeing = partialmethod(build_seeing, owner.__init__)
            stack.enter_context(mock.patch.object(owner, "__init__", seeing))
        engine = harness(role, **options)
    assert engine.connector.scheduler._lookahead_tokens == min(drafts, 1)
    engine.config.model_config.multimodal_config = SimpleNamespace(allow_missing_mm_embeddings=True)
    (worker,) = engine.workers
    engine.model = worker.forward = SeeingForward(worker, lookahead=min(drafts, 1))
    return engine


class SeeingForward(Forward):
    def __init__(self, worker, lookahead):
        vars(self).update(vars(worker.forward))
        self.cache, self.encoded, self.evicted, self.rejected_drafts = EncoderCache(), [], [], 0
        self._runner = EncoderRunner(object(), 1, 1, self.cache, torch.float32, torch.device("cpu"))
        self._lookahead, self._random = lookahead, random.Random(0)
        execute = worker.execute_model

        def evict_and_execute(step):
            self.evicted += step.free_encoder_mm_hashes
            for name in step.free_encoder_mm_hashes:
                self.cache.free_encoder_cache(name)
            return execute(step)

        worker.execute_model = evict_and_execute

    def admit(self, step):
        seen = []
        for new in step.scheduled_new_reqs:
            self.cache.add_request(new.req_id, new.mm_features)
            tokens = as_seen(new.prefill_token_ids or new.prompt_token_ids, new.mm_features)
            seen.append(replace(new, prefill_token_ids=tokens))
        for request_id, updates in getattr(step, "encoder_input_updates", {}).items():
            self.cache.update_encoder_inputs(request_id, updates)
        return super().admit(replace(step, scheduled_new_reqs=seen))

    def run(self, step, write):
        names, items = self._runner.prepare_mm_inputs(step.scheduled_encoder_inputs)
        for name, (_, item) in zip(names, items, strict=True):
            given = item.get("image_embeds")
            output = item["pixels"].data.repeat(IMAGE_TOKENS, 1) if given is None else given.data[:, :1]
            self.cache.encoder_outputs[name] = output
        self.encoded += names

        cached = step.scheduled_cached_reqs
        starts = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        starts.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        drafts = step.scheduled_spec_decode_tokens
        return {
            name: self._run_one(name, starts[name], count, len(drafts.get(name, ())))
            for name, count in step.num_scheduled_tokens.items()
        }

    def _run_one(self, request_id, start, count, drafts):
        sequence = self._sequences[request_id]
        known = len(sequence.tokens)
        start = min(start, known - 1)  # The scheduler runs ahead, as if every draft had been accepted.
        batch = [np.array(column) for column in ([count], [0], [known], [start])]
        for lookahead in {0, self._lookahead}:
            self._runner.gather_mm_embeddings([request_id], count, *batch, lookahead)

        token = self._write(sequence, start, start + count - drafts)
        if start + count - drafts < known:
            return []
        sequence.tokens.append(token)
        accepted = self._random.randint(0, drafts)
        self.rejected_drafts += drafts - accepted
        for at in range(known, known + accepted):
            sequence.tokens.append(self._write(sequence, at, at + 1))
        return sequence.tokens[known:]
