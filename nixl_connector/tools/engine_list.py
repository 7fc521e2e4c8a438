"""The engines that `route` serves: those of its flags and of its file, with `dns+` names resolved."""

import argparse
import asyncio
import logging
import re
import socket
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from yarl import URL

from nixl_connector import hosts
from nixl_connector.errors import CommandError
from nixl_connector.tools import arguments
from nixl_connector.trust import LOOPBACK, WILDCARDS, Address

logger = logging.getLogger(__name__)

SIDES = ("prefill", "decode")
EVERY_ADDRESS = "dns+"
MAX_ENGINES = 1024  # On each side.
MAX_FILE_BYTES = 2**20
WAIT_S = 1.0  # For the file, and for the resolver. A slower answer is used by the next reading.

Sides = dict[str, list[str]]
_Place = tuple[str, int | None, str]  # A host, a port and a path.


def parse_entries(text: str) -> list[str]:
    """Parse a comma-separated list of engines' URLs, of which any may start with `dns+`."""
    entries = []
    for word in text.strip(", ").split(","):
        address = word.strip().removeprefix(EVERY_ADDRESS)
        prefix = EVERY_ADDRESS if address != word.strip() else ""
        if prefix and address.startswith("https:"):
            raise argparse.ArgumentTypeError(
                f"{word!r} cannot use TLS, as a certificate is for the name and not for its addresses"
            )
        entries += [prefix + url for url in arguments.server_urls(address)]
    return entries


class AppendEntries(argparse.Action):
    """Collects the engines of one side from a flag."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, words: Any, flag: str | None = None
    ) -> None:
        for before, word in pairwise(words):
            is_local = re.fullmatch(r"(localhost|127\.0\.0\.1)?[-:,\d]+", before)
            if word.lower() == "none" or (word.isdecimal() and not is_local):
                raise argparse.ArgumentError(
                    self,
                    f"{word!r} looks like vllm-router's bootstrap port, which is not needed. Leave it out, "
                    f"or give another engine its own {flag}",
                )
        try:
            urls = [url for word in words for url in parse_entries(word)]
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *urls])


def look_up(entry: str) -> list[str]:
    """The URLs that an entry stands for now. Raises OSError if the resolver fails."""
    if not entry.startswith(EVERY_ADDRESS):
        return [entry]
    url = URL(entry.removeprefix(EVERY_ADDRESS))
    try:
        found = socket.getaddrinfo(url.host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno not in (socket.EAI_NONAME, socket.EAI_NODATA):
            raise
        return []  # As for a Service with no pod that is ready.
    family = min(one[0] for one in found)  # An engine that has an address of each must not count as two.
    ips = {str(one[4][0]) for one in found if one[0] == family}
    return [str(url.with_host(ip)).rstrip("/") for ip in sorted(ips)]


def parse_file(text: str) -> Sides:
    sides: Sides = {side: [] for side in SIDES}
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        side = words[0].lower().strip("-:")
        try:
            if side not in sides or len(words) < 2:
                raise argparse.ArgumentTypeError(f"{line[:80]!r} is not `prefill URL` or `decode URL`")
            sides[side] += [entry for word in words[1:] for entry in parse_entries(word)]
        except argparse.ArgumentTypeError as error:
            raise CommandError(f"line {number}: {error}") from None
    return sides


class EngineList:
    """Whatever cannot be read stays as it was: neither a typo nor a DNS outage takes an engine away."""

    def __init__(self, flagged: Sides, file: Path | None, router: Address) -> None:
        self._flagged = flagged
        self._file = file
        self._router = router
        self._text = self._read_file()
        self._entries = self._check(self._text)
        self._reading: asyncio.Task[tuple[str, Sides]] | None = None
        self._look_ups: dict[str, asyncio.Task[list[str]]] = {}
        self._found: dict[str, list[str]] = {}
        self._problems: list[str] = []

    @property
    def is_stale(self) -> bool:
        return bool(self._problems)

    async def read(self) -> Mapping[str, list[str]]:
        problems = await self._reload() + await self._resolve()
        urls = {side: self._expand(self._entries[side]) for side in SIDES}
        if both := sorted(set(urls["prefill"]) & set(urls["decode"])):
            problems.append(
                f"{both[0]} is found on both sides, and only decodes. Give each side its own name"
            )
            urls["prefill"] = [url for url in urls["prefill"] if url not in both]
        for problem in problems:
            if problem not in self._problems:
                logger.warning("%s", problem)
        self._problems = problems
        return urls

    async def _reload(self) -> list[str]:
        """Reads the file again, and returns the problems."""
        self._reading = self._reading or asyncio.create_task(asyncio.to_thread(self._read_changes))
        if not (await asyncio.wait([self._reading], timeout=WAIT_S))[0]:
            return [f"--engines-file {self._file}, or a name in it, is slow to read"]
        reading, self._reading = self._reading, None
        try:
            self._text, self._entries = reading.result()
        except CommandError as error:
            return [f"{error}. The engines stay as they were"]
        return []

    def _read_changes(self) -> tuple[str, Sides]:
        text = self._read_file()
        return text, self._entries if text == self._text else self._check(text)

    def _read_file(self) -> str:
        if self._file is None:
            return ""
        try:
            with self._file.open(encoding="utf-8-sig", errors="replace") as file:
                text = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise CommandError(f"cannot read --engines-file {self._file}: {error.strerror}") from None
        if len(text) > MAX_FILE_BYTES:
            raise CommandError(f"--engines-file {self._file} is larger than {MAX_FILE_BYTES >> 20} MiB")
        return text

    def _check(self, text: str) -> Sides:
        """Returns the entries of the flags and of this text together, if they can work."""
        try:
            listed = parse_file(text)
        except CommandError as error:
            raise CommandError(f"--engines-file {self._file}, {error}") from None
        sides = {side: list(dict.fromkeys(self._flagged[side] + listed[side])) for side in SIDES}
        # An editor may empty the file before it writes it. A fleet may well do without prefill for a while.
        for side in SIDES if self._file is None else ["decode"]:
            if not sides[side]:
                raise CommandError(
                    f"there is no {side} engine: give --{side} URL, or list one in --engines-file"
                )
        if max(map(len, sides.values())) > MAX_ENGINES:
            raise CommandError(f"a side has more than {MAX_ENGINES} engines; share them out among routers")
        places = {entry: _places(entry) for entry in sides["prefill"] + sides["decode"]}
        of_decode = set().union(*(places[entry] for entry in sides["decode"]))
        if both := [entry for entry in sides["prefill"] if places[entry] & of_decode]:
            raise CommandError(
                f"{both[0]} is given as both --prefill and --decode; an engine serves one side"
            )
        if own := [entry for entry in places if self._is_router(places[entry])]:
            raise CommandError(f"{own[0]} is the router's own address; give the router another --port")
        return sides

    def _is_router(self, places: set[_Place]) -> bool:
        host, port = self._router
        ips = {ip for ip, their_port, _ in places if their_port == port and Address(ip, 0).ip is not None}
        if host in ("", *WILDCARDS):
            return any(map(hosts.is_own, ips))
        return bool(ips and ips & set(hosts.resolve(host)))

    async def _resolve(self) -> list[str]:
        """Looks each name up again, and returns the problems."""
        names = {entry for side in SIDES for entry in self._entries[side] if entry.startswith(EVERY_ADDRESS)}
        self._found = {name: self._found.get(name, []) for name in names}
        self._look_ups = {
            name: self._look_ups.get(name) or asyncio.create_task(asyncio.to_thread(self._look_up, name))
            for name in names
        }
        if names:
            await asyncio.wait(self._look_ups.values(), timeout=WAIT_S)
        problems = []
        for name in sorted(names):
            try:
                if self._look_ups[name].done():
                    self._found[name] = self._look_ups.pop(name).result()
                    problems += [] if self._found[name] else [f"{name} has no address"]
            except OSError as error:
                problems.append(f"cannot resolve {name}: {error.strerror}. Its engines stay as they were")
        return problems

    def _look_up(self, name: str) -> list[str]:
        return [url for url in look_up(name) if not self._is_router(_places(url))]

    def _expand(self, entries: list[str]) -> list[str]:
        urls = (url for entry in entries for url in self._found.get(entry, [entry]))
        return list(dict.fromkeys(urls))[:MAX_ENGINES]


def _places(entry: str) -> set[_Place]:
    """Where a URL leads, so that two spellings of one engine compare equal. A name may not resolve yet."""
    parsed = URL(entry.removeprefix(EVERY_ADDRESS))
    host = parsed.host or ""
    found = hosts.resolve(host) or [host]
    return {(LOOPBACK if ip in WILDCARDS else ip, parsed.port, parsed.path) for ip in found}
