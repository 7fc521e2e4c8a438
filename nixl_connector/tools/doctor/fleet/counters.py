"""Tells from a decode engine's counters whether one request's KV moved, though others move them too. No I/O.

The request's prompt is new, so vLLM counts its tokens either as loaded or as computed. Other traffic only
adds to a counter, so one that has risen too little rules that way out, however busy the engine is.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

import msgspec

from nixl_connector.fallbacks import Reason
from nixl_connector.metrics import OTHER_PEERS
from nixl_connector.tools import client

PROMPT_TOKENS = "vllm:prompt_tokens_by_source_total"
FALLBACKS = "vllm:nixl_fallbacks_total"
PEER_LOADS = "vllm:nixl_peer_loads_total"  # The first release lacks it.


class Verdict(Enum):
    MOVED = auto()
    NOT_MOVED = auto()
    UNCLEAR = auto()


@dataclass(frozen=True, slots=True)
class Counters:
    loaded_tokens: float
    computed_tokens: float
    fallbacks: Counter[Reason]
    loads_by_peer: dict[str, float]

    @classmethod
    def read(cls, page: str) -> Self:
        """Raises ValueError or KeyError if the page is not vLLM's."""
        fallbacks: Counter[Reason] = Counter()
        for sample in client.samples(page, FALLBACKS):
            fallbacks[msgspec.convert(sample.labels["reason"], Reason)] += round(sample.value)
        loads: dict[str, float] = defaultdict(float)
        for sample in client.samples(page, PEER_LOADS):
            loads[sample.labels["peer"]] += sample.value if sample.labels["result"] == "loaded" else 0
        computed = client.total(page, PROMPT_TOKENS, source="local_compute")
        return cls(client.loaded_tokens(page), computed, fallbacks, dict(loads))

    def since(self, before: Self) -> "Counters":
        return Counters(
            self.loaded_tokens - before.loaded_tokens,
            self.computed_tokens - before.computed_tokens,
            self.fallbacks - before.fallbacks,
            {peer: loads - before.loads_by_peer.get(peer, 0) for peer, loads in self.loads_by_peer.items()},
        )

    def is_only(self, tokens: int) -> bool:
        """Whether these rises are of one prompt of that length, and no other."""
        return self.loaded_tokens + self.computed_tokens == tokens

    def proves_load(self, tokens: int) -> bool:
        """Half the prompt parts the two ways, since its last few tokens are always computed."""
        return self.computed_tokens < tokens / 2 <= self.loaded_tokens

    def judge(self, tokens: int, peer: str) -> Verdict:
        """For the rises during a request of that many tokens, whose ticket names `peer`."""
        if self.proves_load(tokens):
            return Verdict.MOVED
        if self.loaded_tokens < tokens / 2:
            return Verdict.NOT_MOVED
        # Others' prompts were both loaded and computed meanwhile.
        if self.loads_by_peer.get(peer):
            return Verdict.MOVED  # If not for this request, then for another of the same pair.
        if self.loads_by_peer and not self.loads_by_peer.get(OTHER_PEERS):
            return Verdict.NOT_MOVED
        return Verdict.UNCLEAR if self.fallbacks else Verdict.MOVED  # Every miss is a fallback.
