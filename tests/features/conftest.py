from tests.contract.conftest import caplog_vllm, d, executor, p, policy, start  # noqa: F401
