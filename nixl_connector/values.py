"""Parsers for values as people type them, in the configuration and on the command line.

Each raises a ValueError whose text describes a valid value, such as "true or false".
"""

import json
import re
from collections.abc import Callable, Mapping
from itertools import chain
from typing import TypeVar

from nixl_connector.trust import LOOPBACK, MAX_PORT, Address, is_host_name, parse_host, parse_host_to_dial

T = TypeVar("T")
MIB = 2**20
_MAX_ITEMS = 1024
_MAX_TEXT_CHARS = 1024
_QUANTITY = re.compile(r"(?P<number>[-+]?(\d[\d_]*(\.\d*)?|\.\d+)(e[-+]?\d+)?)\s*(?P<unit>[a-z]*)")
_SECONDS = {
    unit: length_s
    for units, length_s in (
        ("ms msec msecs millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
    )
    for unit in units.split()
}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmg", start=1)
    for suffix, base in {"": 1024, "i": 1024, "ib": 1024, "b": 1000}.items()
}


def flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError("true or false")


def text(value: object) -> str:
    if not isinstance(value, str | int) or not 0 < len(str(value).strip()) <= _MAX_TEXT_CHARS:
        raise ValueError(f"a string of 1 to {_MAX_TEXT_CHARS} characters")
    return str(value).strip()


def number(low: float, high: float) -> Callable[[object], float]:
    return lambda value: _quantity(value, {}, low, high, "a number")


def seconds(low: float, high: float) -> Callable[[object], float]:
    return lambda value: _quantity(
        value, _SECONDS, low, high, "seconds", ", as a number or with a unit: ms, s, m, h or d"
    )


def size_bytes(low: int, high: int) -> Callable[[object], int]:
    return lambda value: int(_quantity(value, _BYTES, low, high, 'bytes, such as "512MiB",'))


def count(low: int, high: int, units: Mapping[str, int] | None = None) -> Callable[[object], int]:
    def read(value: object) -> int:
        if (found := _quantity(value, units or {}, low, high, "a whole number")) % 1:
            raise ValueError(f"a whole number from {low} to {high}")
        return int(found)

    return read


def choice(options: Mapping[str, T]) -> Callable[[object], T]:
    def read(value: object) -> T:
        if (word := str(value).strip().lower()) not in options:
            raise ValueError("one of " + ", ".join(options))
        return options[word]

    return read


def listening_host(value: object) -> str:
    given = text(value)
    return "0.0.0.0" if given == "*" else parse_host(given)


def dialled_host(value: object) -> str:
    return parse_host_to_dial(text(value))


def address(value: object, default_host: str = "0.0.0.0") -> Address:
    """Parse a host, a port, or both. A missing port becomes 0."""
    given = text(value)
    if match := re.fullmatch(r"((?P<host>\[.+\]|[^:]*):)?(?P<port>\d+)", given):
        return Address(listening_host(match["host"] or default_host), count(0, MAX_PORT)(match["port"]))
    return Address(listening_host(given), 0)


def addresses(default_port: int) -> Callable[[object], tuple[Address, ...]]:
    """Make a parser for a list of addresses to dial. One with a range of ports stands for several."""

    def read_item(item: str) -> list[Address]:
        match = re.fullmatch(r"(tcp://)?(?P<first>.+?)((?<=\d)-(?P<last>\d+))?", item)
        if match is None or not re.search(r"(^|:)\d+$", match["first"]):  # A name can end like a range.
            first, last = address(item.removeprefix("tcp://"), LOOPBACK), None
        else:
            first, last = address(match["first"], LOOPBACK), match["last"]
        host, port = parse_host_to_dial(first.host), first.port or default_port
        if Address(host, port).ip is None and not is_host_name(host):
            raise ValueError("an IP address or a host name")
        last_port = count(port, min(port + _MAX_ITEMS, MAX_PORT))(last or port)
        return [Address(host, one) for one in range(port, last_port + 1)]

    def read(value: object) -> tuple[Address, ...]:
        found = tuple(dict.fromkeys(chain.from_iterable(list_of(read_item, expected)(value))))
        if len(found) > _MAX_ITEMS:
            raise ValueError(f"a list of at most {_MAX_ITEMS} {expected}")
        return found

    expected = 'side channels, such as "10.0.0.7:5600", "10.0.0.7:5600-5607" or "engines.llm.svc"'
    return read


def words(value: str) -> list[str]:
    """Split at commas and spaces."""
    return re.findall(r"[^\s,]+", value)


def list_of(read_item: Callable[[str], T], expected: str) -> Callable[[object], tuple[T, ...]]:
    """Make a parser for a JSON list, or one string with commas or spaces between the items."""

    def read(value: object) -> tuple[T, ...]:
        items = words(value) if isinstance(value, str) else value
        try:
            if isinstance(items, list | tuple) and len(items) <= _MAX_ITEMS:
                return tuple(read_item(text(item)) for item in items)
        except ValueError:
            pass
        raise ValueError(f"a list of at most {_MAX_ITEMS} {expected}")

    return read


def text_map(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or len(value) > _MAX_ITEMS:
        raise ValueError(f"a JSON object of at most {_MAX_ITEMS} entries")
    return {str(key): item if isinstance(item, str) else json.dumps(item) for key, item in value.items()}


def _quantity(
    value: object, units: Mapping[str, float], low: float, high: float, kind: str, hint: str = ""
) -> float:
    expected = ValueError(f"{kind} from {low:.12g} to {high:.12g}{hint}")
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or (match["unit"] and match["unit"] not in units):
        raise expected
    found = float(match["number"].replace("_", "")) * units.get(match["unit"], 1)
    if not low <= found <= high:
        raise expected
    return found
