"""Makes prompts, and checks that D's answers to them came from P's KV."""

import random

from nixl_connector.tools import client
from nixl_connector.tools.bench.engines import model
from nixl_connector.tools.bench.engines.deployment import Deployment, Json, complete, metrics_page

LOGPROB_TOLERANCE = {"cpu": 0.01, "cuda": 0.3}


class Answers:
    def __init__(self, engines: Deployment, device: str) -> None:
        self._engines = engines
        self._tolerance = LOGPROB_TOLERANCE[device]
        self._random = random.Random(0)
        self._unchecked: list[tuple[list[int], Json]] = []
        self._loaded_tokens = 0.0

    def new_prompt(self) -> list[int]:
        return self._random.choices(range(model.VOCAB_SIZE), k=model.PROMPT_TOKENS)

    def add(self, prompt: list[int], answer: Json) -> None:
        self._unchecked.append((prompt, answer))

    def check(self) -> None:
        """Raises unless D has loaded every prompt since the last check, and answered with P's logprobs."""
        answers, self._unchecked = self._unchecked, []
        for prompt, answer in answers:
            own = complete(self._engines.prefiller, prompt)
            if logprob_gap(answer, own) > self._tolerance:
                raise ValueError(f"D answered with logprobs {_logprobs(answer)}, and P with {_logprobs(own)}")
        before = self._loaded_tokens
        self._loaded_tokens = client.loaded_tokens(metrics_page(self._engines.decoder))
        if self._loaded_tokens - before < (wanted := len(answers) * (model.PROMPT_TOKENS - 1)):
            raise ValueError(f"D loaded {self._loaded_tokens - before:.0f} of {wanted} tokens")


def logprob_gap(one: Json, other: Json) -> float:
    """The largest difference between the top logprobs of two answers' first tokens."""
    return max(abs(ours - theirs) for ours, theirs in zip(_logprobs(one), _logprobs(other), strict=True))


def _logprobs(answer: Json) -> list[float]:
    return sorted(answer["choices"][0]["logprobs"]["top_logprobs"][0].values())[-5:]
