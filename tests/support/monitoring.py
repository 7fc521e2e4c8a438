"""The shipped alert rules and dashboard, and Prometheus's own tool for checking them."""

import json
import os
import shutil

import yaml

from tests.support.installs import LAUNCH, ROOT, run

MONITORING = LAUNCH / "monitoring"
ALERTS = MONITORING / "alerts.yaml"


def promtool(*words):
    found = shutil.which("promtool", path=f"{os.environ['PATH']}{os.pathsep}{ROOT / '.cache/bin'}")
    assert found, (
        "These tests need promtool on PATH. It comes with Prometheus: in your distribution's package "
        "`promtool` or `prometheus`, or conda-forge's. On Debian and Ubuntu, .ci/run fetches it."
    )
    return run(found, *words)


def alert_names():
    return [
        rule["alert"] for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
    ]


def panel_queries():
    """Each panel's queries by its title, with Grafana's variables filled in."""
    text = (MONITORING / "dashboard.json").read_text()
    for variable, value in {"$job": ".*", "$instance": ".*", "$__rate_interval": "1m"}.items():
        text = text.replace(variable, value)
    panels = [panel for panel in json.loads(text)["panels"] if panel["type"] != "row"]
    return {panel["title"]: [target["expr"] for target in panel["targets"]] for panel in panels}
