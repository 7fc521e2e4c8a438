"""The `vllm` command, run by the fork server at $VLLM_FORK_SERVER. This process lasts as long as that one."""

import json
import os
import select
import signal
import socket
import sys

with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.connect(os.environ.pop("VLLM_FORK_SERVER"))
    request = {"arguments": sys.argv[1:], "env": dict(os.environ), "group": os.getpgrp()}
    namespaces = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("user", "net")]
    socket.send_fds(server, [json.dumps(request).encode()], [sys.stdout.fileno(), *namespaces])
    engine = os.pidfd_open(int(server.recv(32)))

signal.signal(signal.SIGTERM, lambda number, _: signal.pidfd_send_signal(engine, number))
select.select([engine], [], [])
