"""What one engine says about itself. None of these calls makes it compute anything."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from nixl_connector.config import MODULE, MODULE_KEY
from nixl_connector.tools import client
from nixl_connector.tools.doctor.findings import Finding, Status
from nixl_connector.tools.doctor.fleet import counters
from nixl_connector.tools.doctor.fleet.api import KEY_VARIABLE, Api, Failure

PLAIN = "a user's message"
_QUESTION = {"role": "user", "content": "Which harbour is nearest?"}
_TOOL = {
    "name": "locate",
    "description": "Finds a place.",
    "parameters": {"type": "object", "properties": {}},
}
# Templates can agree on the simplest chat and differ on the others.
CHATS: dict[str, dict[str, Any]] = {
    PLAIN: {"messages": [_QUESTION]},
    "a conversation with a system prompt": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            _QUESTION,
            {"role": "assistant", "content": "The northern one."},
            {"role": "user", "content": "How far is it?"},
        ]
    },
    "a chat with tools": {"messages": [_QUESTION], "tools": [{"type": "function", "function": _TOOL}]},
}


class Model(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None  # Only a LoRA has one.
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: Annotated[list[Model], msgspec.Meta(min_length=1)]


class _Tokens(msgspec.Struct):
    tokens: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Engine:
    side: str
    url: str
    models: list[Model]
    ranks: int
    # The tokens of each of CHATS, and none for one that it refuses. Empty if it has no /tokenize.
    renderings: dict[str, tuple[int, ...]]

    def __str__(self) -> str:
        return f"{self.side} {self.url}"

    @property
    def names(self) -> list[str]:
        return [model.id for model in self.models if model.parent is None]

    @property
    def has_template(self) -> bool:
        return self.renderings.get(PLAIN) != ()


async def meet(api: Api, side: str, url: str) -> tuple[Engine | None, Finding]:
    """The engine is None unless it runs this connector: a ticket of another kind can do an engine harm."""
    where: dict[str, str | float] = {side: url}
    try:
        models = (await api.json(url, "/v1/models", _Models)).data
        page = await api.text(url, "/metrics")
        if fault := _fault_in(page):
            return None, Finding("engine", Status.FAIL, f"{side} {url} {fault[0]}", fault[1], where)
        renderings = await _render(api, url)
    except Failure as failure:
        return None, Finding("engine", Status.FAIL, f"{side} {failure}.", _remedy_for(failure), where)
    ranks = len({sample.labels.get("engine") for sample in client.samples(page, counters.FALLBACKS)})
    engine = Engine(side, url, models, ranks, renderings)
    message = f"{engine} runs this connector, and the model {models[0].root or models[0].id!r}."
    if ranks > 1:
        remedy = f"It chooses which of its {ranks} data-parallel ranks is tried. `--peer` checks any one."
        return engine, Finding("engine", Status.NOTE, message, remedy, where)
    return engine, Finding("engine", Status.OK, message, data=where)


def _fault_in(page: str) -> tuple[str, str] | None:
    """Tells the connector from its series, which all start at zero."""
    series = {line.partition("{")[0] for line in page.splitlines()}
    if counters.PROMPT_TOKENS not in series:
        return (
            "has none of vLLM's token counters, so nothing could prove a hand-off.",
            "Give an engine's own URL, not a router's, and start it without --disable-log-stats.",
        )
    if counters.FALLBACKS in series:
        return None
    if any(name.startswith("vllm:nixl_") for name in series):
        return (
            "runs vLLM's built-in connector, which cannot exchange KV with this one.",
            f'Add "{MODULE_KEY}": "{MODULE}" to its --kv-transfer-config, or leave it out of this fleet.',
        )
    return (
        "shows no sign of this connector in its metrics.",
        f'Give it a --kv-transfer-config with "kv_connector": "NixlConnector", "{MODULE_KEY}": "{MODULE}" '
        "and a kv_role. If it has one, unset VLLM_USE_RUST_FRONTEND, which hides the connector's metrics.",
    )


async def _render(api: Api, url: str) -> dict[str, tuple[int, ...]]:
    renderings = {}
    for name, chat in CHATS.items():
        try:
            renderings[name] = (await api.json(url, "/tokenize", _Tokens, chat)).tokens
        except Failure as failure:
            if failure.status is None:
                raise
            if failure.status not in (400, 500):  # Those are a template's own refusals.
                return {}
            renderings[name] = ()
    return renderings


def _remedy_for(failure: Failure) -> str:
    if failure.status in (401, 403):
        return f"Set {KEY_VARIABLE} here to that engine's --api-key."
    return "Give the URL of its HTTP API, not its side channel. Check that it has finished starting."
