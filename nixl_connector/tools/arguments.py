"""Command-line values as people type them. Each parser is an argparse `type`."""

import argparse
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from yarl import URL

from nixl_connector import values
from nixl_connector.trust import MAX_PORT, Address

T = TypeVar("T")


def argument(read: Callable[[str], T]) -> Callable[[str], T]:
    """Turn a parser from `values` into an argparse `type`."""

    def parse(text: str) -> T:
        try:
            return read(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None

    return parse


def whole_number(low: int, high: int, **units: int) -> Callable[[str], int]:
    return argument(values.count(low, high, units))


def one_of(choices: Collection[str]) -> Callable[[str], str]:
    return argument(values.choice({choice: choice for choice in choices}))


def list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Make a parser for one or more items, with commas or spaces between them."""
    return lambda text: [parse(word) for word in values.words(text) or [text]]


port = whole_number(1, MAX_PORT)


@argument
def address(text: str) -> Address:
    """Parse `host:5600`, `[::1]:5600`, `5600` and `tcp://host:5600/` alike."""
    with suppress(ValueError):
        if (found := values.address(re.sub(r"^\w+://|/$", "", text.strip()), "localhost")).port:
            return found
    raise ValueError("HOST:PORT, such as 10.0.0.1:5600 or [fd00::1]:5600")


def server_urls(text: str) -> list[str]:
    """Parse a comma-separated list of `host:8100`, `8100`, `http://host:8100/` or `http://host:8100/v1`."""
    return [_server_url(word.strip()) for word in text.strip(", ").split(",")]


def _server_url(text: str) -> str:
    address = f"127.0.0.1:{text.lstrip(':')}" if text.lstrip(":").isdecimal() else text
    try:
        url = URL(address if "://" in address else f"http://{address}")
    except ValueError:
        url = URL()
    if url.user or url.password:
        raise argparse.ArgumentTypeError("an engine's URL cannot hold a password; clients send their own key")
    if url.scheme not in ("http", "https") or not url.host or " " in url.host or url.query or url.fragment:
        raise argparse.ArgumentTypeError(f"{text!r} is not an engine's address, such as http://10.0.0.1:8100")
    return str(url).rstrip("/").removesuffix("/v1")


def http_url(host: str, port: int) -> str:
    """Return the URL at which a client on this machine finds a server that listens on `host`."""
    reachable = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{Address(reachable, port)}"
