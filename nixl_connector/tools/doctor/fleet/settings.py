"""Compares what engines must agree on, beyond what they compare themselves when they pair. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from nixl_connector.tools.doctor.findings import Finding, Status
from nixl_connector.tools.doctor.fleet.engines import CHATS, PLAIN, Engine

T = TypeVar("T", bound=Hashable)
SAME_TEMPLATE = "Give all the same --chat-template, --default-chat-template-kwargs and --tokenizer."


def compare(engines: Sequence[Engine]) -> Iterator[Finding]:
    if len(engines) > 1:
        yield from (_names(engines), _lengths(engines), _templates(engines))


def common_name(prefill: Engine, decode: Engine) -> str | None:
    return next((name for name in prefill.names if name in decode.names), None)


def can_hand_off(prefill: Engine, decode: Engine) -> bool:
    """False where `compare` has found why not. Trying anyway would only count a fallback."""
    renderings = {engine.renderings[PLAIN] for engine in (prefill, decode) if engine.renderings}
    return common_name(prefill, decode) is not None and len(renderings) < 2


def _names(engines: Sequence[Engine]) -> Finding:
    groups = _group(engines, lambda engine: tuple(sorted(model.id for model in engine.models)))
    if len(groups) == 1:
        return Finding("names", Status.OK, f"All serve {_listed(*groups)}.")
    has_common = set.intersection(*(set(engine.names) for engine in engines))
    message = f"The served names differ: {_each(groups, _listed)}."
    remedy = "Give all the same --served-model-name and LoRAs. An engine refuses a name that it lacks."
    return Finding("names", Status.WARN if has_common else Status.FAIL, message, remedy)


def _lengths(engines: Sequence[Engine]) -> Finding:
    groups = _group(engines, lambda engine: engine.models[0].max_model_len)
    if len(groups) == 1:
        return Finding("length", Status.OK, f"All take {next(iter(groups))} tokens.")
    remedy = "Give all the same --max-model-len. A request that fits one engine is refused by another."
    return Finding("length", Status.WARN, f"The longest request differs: {_each(groups, str)}.", remedy)


def _templates(engines: Sequence[Engine]) -> Finding:
    known = [engine for engine in engines if engine.renderings]
    for chat in CHATS:
        if len(groups := _by_rendering(known, chat)) > 1:
            message = f"The engines turn {chat} into different tokens, so its KV cannot be used: "
            ways = _each(groups, lambda tokens: f"{len(tokens)} tokens" if tokens else "refused")
            return Finding("template", Status.FAIL, f"{message}{ways}.", SAME_TEMPLATE)
    if unknown := [str(engine) for engine in engines if not engine.renderings]:
        message = f"There is no /tokenize on {', '.join(unknown)}."
        return Finding("template", Status.NOTE, message, "Only the chat of each hand-off is compared there.")
    if not engines[0].has_template:
        remedy = "To serve chats, give all the same --chat-template."
        return Finding("template", Status.NOTE, "No engine takes a chat, so completions are tried.", remedy)
    return Finding("template", Status.OK, f"All turn {len(CHATS)} kinds of chat into the same tokens.")


def _by_rendering(engines: Sequence[Engine], chat: str) -> dict[tuple[int, ...], list[Engine]]:
    return _group(engines, lambda engine: engine.renderings[chat])


def _group(engines: Sequence[Engine], read: Callable[[Engine], T]) -> dict[T, list[Engine]]:
    groups = defaultdict(list)
    for engine in engines:
        groups[read(engine)].append(engine)
    return groups


def _each(groups: dict[T, list[Engine]], describe: Callable[[T], str]) -> str:
    return "; ".join(f"{describe(value)} on {', '.join(map(str, group))}" for value, group in groups.items())


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names))
