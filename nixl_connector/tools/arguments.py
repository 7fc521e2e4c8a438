"""Command-line values as people type them. Each parser is an argparse `type`."""

import argparse
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from yarl import URL

from nixl_connector import values
from nixl_connector.trust import MAX_PORT, Address, is_host_name

T = TypeVar("T")
MAX_PORTS_IN_RANGE = 256
_SCHEMES = ("http", "https")
_API_PATH = re.compile(r"/v1(/(chat/completions|completions|responses|messages|models))?$")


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
    """Parse a comma-separated list of `host:8100`, `8100`, `host:8100-8103` or `http://host:8100/v1`."""
    return [_server_url(one) for word in text.strip(", ").split(",") for one in _each_port(word.strip())]


def _each_port(text: str) -> list[str]:
    if not (match := re.fullmatch(r"(?P<host>.*:|)(?P<first>\d{1,5})-(?P<last>\d{1,5})(?P<path>/.*|)", text)):
        return [text]
    ports = range(int(match["first"]), int(match["last"]) + 1)
    if not 0 < len(ports) <= MAX_PORTS_IN_RANGE:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not 1 to {MAX_PORTS_IN_RANGE} ports, the lower one first"
        )
    return [f"{match['host']}{number}{match['path']}" for number in ports]


def _server_url(text: str) -> str:
    address = f"127.0.0.1:{text.lstrip(':')}" if text.lstrip(":").isdecimal() else text
    try:
        url = URL(address if "://" in address else f"http://{address}")
    except (ValueError, IndexError):  # yarl raises the second for some stray brackets.
        url = URL()
    if url.user or url.password:
        raise argparse.ArgumentTypeError("an engine's URL cannot hold a password; clients send their own key")
    host = url.raw_host or ""
    is_host = Address(host, 0).ip is not None or (is_host_name(host) and host not in _SCHEMES)  # "http:/host"
    if url.scheme not in _SCHEMES or not is_host or url.query or url.fragment:
        raise argparse.ArgumentTypeError(f"{text!r} is not an engine's address, such as http://10.0.0.1:8100")
    return _API_PATH.sub("", str(url).rstrip("/"))


def http_url(host: str, port: int) -> str:
    """Return the URL at which a client on this machine finds a server that listens on `host`."""
    reachable = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{Address(reachable, port)}"
