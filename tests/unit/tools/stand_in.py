"""Stands in for `vllm serve` where a test injects faults into `up`. The model's name is the fault."""

import http.server
import json
import os
import signal
import subprocess
import sys

fault, port = sys.argv[2], int(sys.argv[sys.argv.index("--port") + 1])
worker = subprocess.Popen(["sleep", "600"])
print(json.dumps({"secret": os.environ["NIXL_CONNECTOR_SECRET"], "pids": [os.getpid(), worker.pid]}))
if fault == "dies" and "kv_consumer" in str(sys.argv):
    raise MemoryError("no room for the cache")
if fault == "ignores-sigterm":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
while fault == "never-ready":
    signal.pause()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        choices = [{"message": {"content": "Computed alone."}}]
        answer = {"data": [{"id": "m"}], "choices": choices, "usage": {"prompt_tokens": 9}}
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET


http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
