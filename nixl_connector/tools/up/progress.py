"""Shows what each server is doing while it starts."""

import time
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from nixl_connector.tools.process import POLL_S, Server, wait_healthy, without_prefix

PLAIN_INTERVAL_S = 15  # Between lines, where the output is a file or a pipe.


def wait_showing_progress(servers: Sequence[Server], timeout_s: float, console: Console) -> None:
    started_at = printed_at = time.monotonic()
    unreported = list(servers)
    spinner = Spinner("dots")

    def show(waiting: Sequence[Server]) -> None:
        nonlocal printed_at
        elapsed = f"{time.monotonic() - started_at:.0f} s"
        for server in [server for server in unreported if server not in waiting]:
            unreported.remove(server)
            console.print(f"{server.name:<10} ready after {elapsed} at {server.url}")
        if console.is_terminal:
            table = Table.grid(padding=(0, 1))
            for server in waiting:
                doing = Text(_doing(server), style="dim", no_wrap=True)
                doing.truncate(max(10, console.width - 24), overflow="ellipsis")
                table.add_row(f"{server.name:<10}", spinner, elapsed, doing)
            live.update(table)
        elif time.monotonic() - printed_at > PLAIN_INTERVAL_S:
            printed_at = time.monotonic()
            for server in waiting:
                console.print(f"{server.name:<10} starting, {elapsed}: {_doing(server)[:100]}")

    with Live(console=console, transient=True, refresh_per_second=1 / POLL_S) as live:
        wait_healthy(servers, timeout_s, show)


def _doing(server: Server) -> str:
    lines = server.log_tail(max_bytes=4096)
    return without_prefix(lines[-1]) if lines else "importing"
