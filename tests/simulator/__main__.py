"""`python -m tests.simulator` runs many schedules; with `--replay SEED` it prints every step of one."""

import argparse
import logging
import sys
import time
from collections import Counter

from nixl_connector.log import log
from tests.simulator.world import World

MAX_FAILURES = 10


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--replay", type=int, metavar="SEED")
    args = parser.parse_args()
    if args.replay is not None:
        World(args.replay, trace=lambda line: print(line[:200])).run()
        return 0

    log.setLevel(logging.ERROR)
    seen, failures = Counter(), 0
    for seed in range(args.first_seed, args.first_seed + args.schedules):
        try:
            world = World(seed)
            world.run()
            seen.update(world.summary())
        except Exception as error:
            failures += 1
            print(f"FAILED {error!r}: python -m tests.simulator --replay {seed}", flush=True)
        seen["schedules"] += 1
        if failures == MAX_FAILURES:
            break
        if not seen["schedules"] % 5000:
            print(f"{seen['schedules']:,} schedules, {failures} failed", flush=True)
    for what, count in sorted(seen.items()):
        print(f"{count:12,} {what}")
    print(f"{failures} of {seen['schedules']:,} schedules failed, in {time.process_time():.0f} s of CPU.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
