"""The package's one logger."""

import logging
from functools import cache

log = logging.getLogger("vllm.nixl_connector")  # Under vLLM's logger, whose format and level it then takes.
warn_once = cache(log.warning)  # For start-up, when vLLM has the configuration read many times.


def printable(text: str) -> str:
    """Replace control characters, so that a peer's or a client's text cannot start a line of its own."""
    return "".join(char if char.isprintable() else " " for char in text)
