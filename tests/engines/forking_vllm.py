"""The `vllm` command, but forking its engine and workers. Spawned, each would import vLLM all over again."""

from vllm import envs
from vllm.entrypoints.cli.main import main

if __name__ == "__main__":
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    main()
