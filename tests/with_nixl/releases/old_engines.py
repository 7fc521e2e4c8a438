"""Runs model-less engines of the release that is first on PYTHONPATH, for a caller on stdin and stdout."""

import json
import os
import runpy
import sys
from pathlib import Path

import msgspec
from nixl_connector.cli.bare import cache
from nixl_connector.cli.bare.engine import BareEngine
from nixl_connector.cli.bare.records import Request, Spec
from nixl_connector.handoff.trust import Trust


def answer(engines, number, method, arguments):
    if method == "start":
        trust = Trust((os.environ["NIXL_CONNECTOR_SECRET"].encode(),) if arguments[1] else ())
        engines[number] = BareEngine(msgspec.convert(arguments[0], Spec), trust, lambda: None)
        return sys.modules[BareEngine.__module__].__file__
    if method == "state":
        return engines[number].state(audit=arguments[0])
    if method in ("prefill", "load"):
        arguments[0] = msgspec.convert(arguments[0], Request)
    return getattr(engines[number], method)(*arguments)


if __name__ == "__main__":
    # Both sides must fill their caches with the same tags. No code of the connector itself is changed.
    cache._mix = runpy.run_path(Path(__file__).parents[3] / "nixl_connector" / "testing" / "tags.py")["mix"]
    running, answers = {}, os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # NIXL logs to stdout.
    for line in sys.stdin:
        answers.write(msgspec.json.encode(answer(running, *json.loads(line))) + b"\n")
    os._exit(0)
