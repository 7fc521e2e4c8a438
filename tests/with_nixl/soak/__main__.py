"""`make soak`."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.with_nixl.soak.run import Soak

parser = argparse.ArgumentParser(prog="make soak ARGS=")
parser.add_argument("--hand-offs", type=int, default=10_000)
parser.add_argument("--faults", type=int, default=24, help="kills and freezes, evenly spread")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

logs, started_at = Path(tempfile.mkdtemp(prefix="nixl-soak-")), time.monotonic()
print(f"The engines' logs are in {logs}.")
print(f"{'hand-offs':>9}  {'P: MiB':>8} threads  fds  {'D: MiB':>8} threads  fds", flush=True)


def show(loaded, *usages):
    cells = (f"{usage.rss_mib:>8} {usage.threads:>7} {usage.descriptors:>4}" for usage in usages)
    print(f"{loaded:>9}", *cells, sep="  ", flush=True)


with ExitStack() as stack:
    report = Soak(stack, logs, args.seed, show).run(args.hand_offs, args.faults)
for name, count in sorted(report.counts.items()):
    print(f"{count:>13,} {name}")
print(
    *report.problems,
    f"{'FAIL' if report.problems else 'PASS'} in {time.monotonic() - started_at:.0f} s",
    sep="\n",
)
sys.exit(bool(report.problems))
