"""The package's one logger."""

import logging

log = logging.getLogger("vllm.nixl_connector")  # Under vLLM's logger, whose format and level it then takes.


def printable(text: str) -> str:
    """Replace control characters, so that a peer's or a client's text cannot start a line of its own."""
    return "".join(char if char.isprintable() else " " for char in text)
