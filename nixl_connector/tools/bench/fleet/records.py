"""What the fleet section found, as it is written to JSON."""

import msgspec


class Counts(msgspec.Struct, frozen=True):
    """Prompt tokens, by the engines' own metrics."""

    computed_on_p: int
    computed_on_d: int
    handed_off: int  # Loaded by D through the connector.
    from_peers: int
    declined: dict[str, int]  # By reason.

    @property
    def computed(self) -> int:
        return self.computed_on_p + self.computed_on_d


class Replay(msgspec.Struct, frozen=True):
    router: str
    sharing: bool
    prompt_tokens: int
    fewest_tokens: int
    tokens: Counts
    first_token_s: list[float]  # One for each request.


class Misses(msgspec.Struct, frozen=True):
    """First-token times of never-seen prompts, each sent to a P that shares and to one that does not."""

    prompt_tokens: int
    sharing_s: list[float]
    alone_s: list[float]
    lookups: dict[str, int]  # By result.


class Fleet(msgspec.Struct):
    id_tokens: int
    clients: int
    reuse: float  # The share of the replay's ids that are repeats.
    trace_reuse: float
    replays: list[Replay] = []
    misses: Misses | None = None
