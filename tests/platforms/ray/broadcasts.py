"""Waits until the application runs, and then calls its replicas as docs/ray-serve.md says to.

Each line of input is `[deployment, method, arguments]`.
"""

import json
import sys
import time

import ray
from ray import serve

ray.init(address="auto", log_to_driver=False)
while not (app := serve.status().applications.get("llm")) or app.status != "RUNNING":
    if app and (
        app.status == "DEPLOY_FAILED" or any("failed" in one.message for one in app.deployments.values())
    ):
        sys.exit(str(app))
    time.sleep(1)
print("results: null", flush=True)

for line in sys.stdin:
    deployment, method, arguments = json.loads(line)
    results = serve.get_deployment_handle(deployment, "llm").broadcast(method, **arguments).results()
    print("results:", json.dumps(results), flush=True)
