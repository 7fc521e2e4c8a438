"""Reads the Kubernetes manifest as a cluster would."""

import re

import yaml

from tests.support.installs import LAUNCH

KUBERNETES = LAUNCH / "kubernetes"
FIELDS = {"metadata.namespace": "llm", "status.podIP": "192.0.2.1"}


def objects(kind):
    documents = yaml.safe_load_all((KUBERNETES / "fleet.yaml").read_text())
    return {doc["metadata"]["name"]: doc for doc in documents if doc["kind"] == kind}


def pod(name):
    return objects("Deployment")[name]["spec"]["template"]


def container(name):
    (only,) = pod(name)["spec"]["containers"]
    return only


def selected_by(labels):
    return [
        name for name in objects("Deployment") if labels.items() <= pod(name)["metadata"]["labels"].items()
    ]


def command(name, **config_map_changes):
    """The pod's command line, with each $(VARIABLE) filled in."""
    spec, env = container(name), {}
    for source in spec.get("envFrom", []):
        if "configMapRef" in source:
            env |= objects("ConfigMap")[source["configMapRef"]["name"]]["data"] | config_map_changes
    for entry in spec["env"]:
        env[entry["name"]] = entry.get("value") or FIELDS[entry["valueFrom"]["fieldRef"]["fieldPath"]]
    return [
        re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in spec["command"] + spec["args"]
    ]
