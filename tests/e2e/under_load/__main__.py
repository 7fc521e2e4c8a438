"""`python -m tests.e2e.under_load` runs each scenario with this connector and with vLLM's built-in one."""

import argparse
import contextlib
import resource
import sys

from tests.e2e.under_load import scenarios
from tests.e2e.under_load.site import CONNECTORS, long_step, paused, start
from tests.e2e.under_load.without_a_model import mass_arrival, step_beside_a_queue
from tests.support import vllms


def sick_decoder(site, sickness):
    bystander, (wait_s, since_s), own = scenarios.sick_decoder(site, sickness, site.strict, site.lenient)
    return f"other D: {bystander}, after {wait_s:.1f} s ({since_s:.1f} s into it); its own: {own}"


def costs(idle_s, queued_s):
    return f"{idle_s * 1e3:.2f} ms idle, {queued_s * 1e3:.2f} ms with 1,000 queued ({queued_s / idle_s:.2f}x)"


def queue(site):
    idle_s, queued_s, waiting = scenarios.queue_on_the_prefiller(site, 1000)
    return f"a token takes {costs(idle_s, queued_s)}; {waiting} wait on D"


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
WITHOUT_A_MODEL = {
    "step-cost": lambda connector: costs(*step_beside_a_queue(connector, 1000)),
    "mass-arrival": lambda connector: "{}, in {:.0f} s".format(*mass_arrival(connector, 4000)),
}


def main():
    names = [*ON_ENGINES, *WITHOUT_A_MODEL]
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
        for name in filter(args.scenarios.__contains__, WITHOUT_A_MODEL):
            for connector in args.connectors:
                report(connector, name, WITHOUT_A_MODEL[name](connector))


if __name__ == "__main__":
    main()
