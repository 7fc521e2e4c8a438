"""Command-line values as people type them. Each parser is an argparse `type`."""

import argparse
from collections.abc import Callable

from yarl import URL


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if low <= int(text) <= high:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")

    return parse


port = whole_number(1, 65535)


def server_urls(text: str) -> list[str]:
    """Comma-separated. Takes `host:8100`, `8100`, `http://host:8100/` and `http://host:8100/v1` alike."""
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
    """Where a client on this machine finds a server that listens on `host`."""
    reachable = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
