"""Imports vLLM once, and forks a `vllm` command for each call of `forked_vllm.py`.

Most of an engine's start-up is imports, which each of its spawned processes would repeat. The connector is
not among them: every engine loads it as vLLM would.
"""

import ctypes
import gc
import importlib
import json
import os
import random
import signal
import socket
import sys
from functools import partialmethod

import vllm
from vllm import envs
from vllm.distributed.device_communicators import shm_broadcast
from vllm.entrypoints.cli.main import main
from vllm.model_executor.models import registry

MAX_REQUEST_BYTES = 1 << 17
# vLLM imports these only once it runs.
LATE_IMPORTS = (
    "vllm.v1.worker.cpu_worker",  # First, as it alters what later ones import.
    "transformers.models.llama.modeling_llama",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.launchers.run_batch",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.scale_out.derender.api_router",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.transformers",
    "vllm.v1.engine.async_llm",
)


def import_ahead():
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    registry._run_in_subprocess = lambda inspect_model: inspect_model()  # That too would import vLLM anew.
    # Each idle worker would spin for a second after every step, and there are more workers than cores.
    shm_broadcast.SpinCondition.__init__ = partialmethod(shm_broadcast.SpinCondition.__init__, busy_loop_s=0)
    shm_broadcast.SHM_READER_RECHECK_INTERVAL_MS = 20  # A worker that does not spin can miss its wake-up.
    gc.freeze()  # vLLM collects several times as it starts.


def serve(path):
    """Returns in each child, with the connection to the caller that it stands for."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        print("Ready to fork", vllm.__file__)
        while True:
            caller, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return caller
            caller.close()


def take_the_place_of(caller):
    """Takes over its arguments, environment, output, process group and namespaces."""
    message, (output, *namespaces), *_ = socket.recv_fds(caller, MAX_REQUEST_BYTES, 3)
    request = json.loads(message)
    os.setpgid(0, request["group"])
    os.dup2(output, 1)
    os.dup2(output, 2)
    for kind, namespace in zip(("user", "net"), namespaces, strict=True):
        is_another = not os.path.samestat(os.fstat(namespace), os.stat(f"/proc/self/ns/{kind}"))
        if is_another and ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
    os.environ.update(request["env"])
    sys.argv = ["vllm", *request["arguments"]]
    random.seed()
    caller.send(b"%d" % os.getpid())


if __name__ == "__main__":
    import_ahead()
    with serve(sys.argv[1]) as connection:
        take_the_place_of(connection)
    main()
