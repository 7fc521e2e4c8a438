"""`python -m tests.e2e.under_load` runs each scenario with this connector and with vLLM's built-in one."""

import argparse
import contextlib
import resource
import sys

from tests.e2e.under_load import scenarios
from tests.e2e.under_load.mass_arrival import mass_arrival
from tests.e2e.under_load.site import CONNECTORS, long_step, paused, start
from tests.support import vllms


def sick_decoder(site, sickness):
    bystander, (wait_s, since_s), own = scenarios.sick_decoder(site, sickness, site.strict, site.lenient)
    return f"other D: {bystander}, after {wait_s:.1f} s ({since_s:.1f} s into it); its own: {own}"


def queue(site):
    idle, queued, waiting = scenarios.queue_on_the_prefiller(site, 1000)
    costs = [
        f"{what} {before * 1e3:.2f} to {after * 1e3:.2f} ms ({after / before:.2f}x)"
        for what, before, after in zip(("a token", "the core's CPU"), idle, queued, strict=True)
    ]
    return f"{', '.join(costs)}, with {waiting} waiting on D"


def usage(site):
    routers = {"vllm-router": site.vllm_router, "route": site.route}
    return "; ".join(
        f"{name}{', streamed' * stream}: {scenarios.usage(site, router, stream=stream)}"
        for name, router in routers.items()
        for stream in (False, True)
    )


def frozen_prefiller(site):
    return ", ".join(
        f"{'answered' if is_answered else 'no answer'} after {wait_s:.1f} s"
        for is_answered, wait_s in scenarios.frozen_prefiller(site)
    )


ON_ENGINES = {
    "usage": usage,
    "step-on-d": lambda site: scenarios.burst_during_a_step(site, site.vllm_router, site.strict, 7),
    "step-on-p": lambda site: scenarios.burst_during_a_step(site, site.route, site.p, 25),
    "paused-d": lambda site: sick_decoder(site, paused),
    "hung-d": lambda site: sick_decoder(site, long_step),
    "queue-on-p": queue,
    "frozen-p": frozen_prefiller,  # Last, since a connector may not recover from it.
}


def main():
    names = [*ON_ENGINES, "mass-arrival"]
    parser = argparse.ArgumentParser(prog="python -m tests.e2e.under_load", description=__doc__)
    parser.add_argument("--connectors", nargs="+", choices=CONNECTORS, default=list(CONNECTORS))
    parser.add_argument("--scenarios", nargs="+", choices=names, default=names)
    parser.add_argument("--vllm", choices=(*vllms.OFFICIAL, vllms.CPU_BUILD), default=vllms.NEWEST)
    args, output = parser.parse_args(), sys.stdout
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # A socket for each queued request.

    def report(connector, name, result):
        print(f"{connector:9} {name:13} {result}", file=output, flush=True)

    with contextlib.redirect_stdout(sys.stderr):  # The engines' logs.
        for connector in args.connectors:
            if chosen := [name for name in ON_ENGINES if name in args.scenarios]:
                with start(connector, args.vllm) as site:
                    for name in chosen:
                        report(connector, name, ON_ENGINES[name](site))
        for connector in args.connectors if "mass-arrival" in args.scenarios else ():
            report(connector, "mass-arrival", "{}, in {:.0f} s".format(*mass_arrival(connector, 4000)))


if __name__ == "__main__":
    main()
