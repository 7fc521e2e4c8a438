"""The stand-in forward pass of one rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nixl_connector.testing.harness.values import LayerValues, next_token, prefix_tags


@dataclass(frozen=True)
class Layer:
    name: str
    group: int
    window: int | None
    values: LayerValues
    is_drafters: bool = False  # It attends only from beyond the request's tokens.
    is_replayed: bool = False

    def first_read(self, context: "Context") -> int:
        """The first of a context's tokens that this layer attends to."""
        if self.window is None:
            return 0
        query = context.request_tokens if self.is_drafters else len(context.tokens)
        return max(query + 1 - self.window, context.replay_start if self.is_replayed else 0)


@dataclass(frozen=True)
class Context:
    """KV that a request was given and did not compute: a prefix hit or a load."""

    request_id: str
    tokens: list[int]
    block_ids: list[list[int]]  # One list a cache group.
    request_tokens: int
    replay_start: int  # A replayed window has no KV before this.


@dataclass
class _Sequence:
    tokens: list[int]
    prompt_len: int
    block_ids: list[list[int]]
    replay_start: int

    def context(self, request_id: str, tokens: int) -> Context:
        return Context(
            request_id, self.tokens[:tokens], _copy(self.block_ids), len(self.tokens), self.replay_start
        )


class Forward:
    """Follows the scheduler's outputs as a model runner does, and writes the scheduled tokens."""

    def __init__(self, layers: list[Layer], weights: int, device: torch.device) -> None:
        self.weights = weights
        self._layers = layers
        self._device = device
        self._sequences: dict[str, _Sequence] = {}
        self._scheduled: list[tuple[list[torch.Tensor], torch.Tensor, int, int]] = []  # To be written.

    def forget(self, request_ids: set[str]) -> None:
        for request_id in request_ids:
            self._sequences.pop(request_id, None)

    def admit(self, step: Any) -> list[Context]:
        """Takes in the step's block tables. Returns what its new and resumed requests start from."""
        starts, self._scheduled = {}, []
        for new in step.scheduled_new_reqs:
            tokens = list(new.prefill_token_ids or new.prompt_token_ids)
            self._sequences[new.req_id] = _Sequence(
                tokens, len(new.prompt_token_ids), _copy(new.block_ids), new.replay_start
            )
            starts[new.req_id] = new.num_computed_tokens
        cached = step.scheduled_cached_reqs
        for index, request_id in enumerate(cached.req_ids):
            sequence, new_block_ids = self._sequences[request_id], cached.new_block_ids[index]
            # Only the older model runner of 0.32 gets resumed requests here and not as new ones.
            if request_id in getattr(cached, "resumed_req_ids", ()):
                del sequence.tokens[sequence.prompt_len + cached.num_output_tokens[index] :]
                sequence.block_ids = _copy(new_block_ids)
                starts[request_id] = cached.num_computed_tokens[index]
            elif new_block_ids is not None:
                for block_ids, added in zip(sequence.block_ids, new_block_ids, strict=True):
                    block_ids.extend(added)
        return [self._sequences[name].context(name, start) for name, start in starts.items() if start]

    def run(self, step: Any, write: bool) -> dict[str, list[int]]:
        """Returns the token sampled for each scheduled request, or none in mid-prefill.

        Their KV is written by `write_layer`.
        """
        cached = step.scheduled_cached_reqs
        starts = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        starts.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        sampled = {}
        for request_id, count in step.num_scheduled_tokens.items():
            sequence, start = self._sequences[request_id], starts[request_id]
            token = self._write(sequence, start, start + count) if write else 0
            sampled[request_id] = [token] if start + count == len(sequence.tokens) else []
            sequence.tokens += sampled[request_id]
        return sampled

    def write_layer(self, name: str) -> None:
        for tables, tags, start, stop in self._scheduled:
            for layer in (layer for layer in self._layers if layer.name == name):
                layer.values.write(tables[layer.group], tags, start, stop)

    def count_wrong_words(self, context: Context) -> int:
        """Compares all that attention would read of `context` with what its tokens give."""
        tags = prefix_tags(context.tokens, self.weights).to(self._device)
        tables, stop = self._tables(context.block_ids), len(context.tokens)
        return sum(
            layer.values.count_wrong_words(tables[layer.group], tags, layer.first_read(context), stop)
            for layer in self._layers
        )

    def _write(self, sequence: _Sequence, start: int, stop: int) -> int:
        tags = prefix_tags(sequence.tokens[:stop], self.weights)
        self._scheduled.append((self._tables(sequence.block_ids), tags.to(self._device), start, stop))
        return next_token(tags)

    def _tables(self, block_ids: list[list[int]]) -> list[torch.Tensor]:
        return [torch.tensor(ids, dtype=torch.int64, device=self._device) for ids in block_ids]


def _copy(block_ids: Sequence[Sequence[int]]) -> list[list[int]]:
    return [list(ids) for ids in block_ids]
