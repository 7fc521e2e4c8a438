"""Reads our settings out of vLLM's configuration, and refuses at start-up whatever cannot work."""

import dataclasses
import importlib.util
import os
import re
from dataclasses import dataclass
from typing import Any

from vllm.distributed import model_parallel_is_initialized

from nixl_connector.config import MODULE, SECRET_VARIABLE, Settings, TransferPath, read_settings, read_trust
from nixl_connector.engine import patches, unsafe
from nixl_connector.engine.kv_cache import fingerprint
from nixl_connector.engine.patches.table import Patch
from nixl_connector.engine.patches.tools import caller
from nixl_connector.engine.vllm_types import KVCacheConfig
from nixl_connector.errors import SetupError
from nixl_connector.log import warn_once
from nixl_connector.transport.control.address import SideChannelConfig, read_side_channel
from nixl_connector.transport.worker.nixl_agent import INSTALL_NIXL
from nixl_connector.trust import Trust

RAY_COPIES_VARIABLE = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
# Memory that stays in UCX's registration cache, or mapped in a peer by CUDA IPC, is not freed by a sleep.
_UCX_FOR_SLEEP = {"RCACHE_ENABLE": "n", "TLS": "^cuda_ipc"}


@dataclass(frozen=True, slots=True)
class WorkerSetup:
    settings: Settings
    receives: bool


@dataclass(frozen=True, slots=True)
class Setup(WorkerSetup):
    """The scheduler side's setup. Only its process talks to peers, so only it needs the secret."""

    trust: Trust
    side_channel: SideChannelConfig
    misses_fail: bool
    keeps_conversations: bool
    reads_llm_d_keys: bool  # Or a sibling does.
    shares_its_url: bool  # With other data-parallel ranks.
    is_under_dynamo: bool
    traces_endpoint: str | None


def read_worker_setup(vllm_config: Any, kv_cache_config: KVCacheConfig | None = None) -> WorkerSetup:
    """Reads and checks what both sides need. Without `kv_cache_config` it skips the checks of the cache."""
    transfer = vllm_config.kv_transfer_config
    settings = read_settings(transfer.kv_connector_extra_config or {})
    groups = () if kv_cache_config is None else kv_cache_config.kv_cache_groups
    unsafe.check(vllm_config, groups, patches.sibling_names())
    path = transfer_path(transfer, vllm_config.device_config.device_type, settings.transfer_path)
    settings = dataclasses.replace(settings, transfer_path=path)
    settings = dataclasses.replace(settings, ucx_backend_params=_ucx_params(vllm_config, settings))
    return WorkerSetup(settings, receives(transfer, settings))


def read_setup(vllm_config: Any, kv_cache_config: KVCacheConfig | None = None) -> Setup:
    common = read_worker_setup(vllm_config, kv_cache_config)
    trust = read_trust(common.settings, os.environ)
    side_channel = read_side_channel(
        common.settings, trust, os.environ, vllm_config.parallel_config.data_parallel_index
    )
    misses_fail = vllm_config.kv_transfer_config.kv_load_failure_policy == "fail"
    groups = () if kv_cache_config is None else kv_cache_config.kv_cache_groups
    keeps = common.settings.bidirectional_kv_xfer and unsafe.can_keep_conversations(vllm_config, groups)
    # vLLM gives each rank's id this ending, even where it runs the ranks as engines of size 1.
    is_rank = re.search(r"_dp\d+$", str(vllm_config.kv_transfer_config.engine_id)) is not None
    return Setup(
        common.settings,
        common.receives,
        trust,
        side_channel,
        misses_fail,
        keeps,
        reads_llm_d_keys=not patches.has_p2p_sibling(),
        shares_its_url=is_rank and not vllm_config.parallel_config.data_parallel_external_lb,
        is_under_dynamo=patches.is_under_dynamo(vllm_config),
        traces_endpoint=vllm_config.observability_config.otlp_traces_endpoint,
    )


def check_while_configuring() -> None:
    """Checks the setup when vLLM first looks our class up, which is long before it has loaded the weights."""
    vllm_config = caller(Patch.FIND_CONFIG, lambda owner: type(owner).__name__ == "VllmConfig")
    # A worker derives further configurations as it builds the model, from one that has been checked.
    if vllm_config is None or model_parallel_is_initialized():
        return
    patches.report_rejections()
    parallel = vllm_config.parallel_config
    if parallel.data_parallel_backend == "ray":
        _have_ray_copy(SECRET_VARIABLE)
    if vllm_config.kv_transfer_config.kv_connector_module_path != MODULE:
        return
    # A node with no local rank only serves the API, and vLLM would divide by their number.
    has_scheduler = parallel.nnodes == 1 or (
        parallel.data_parallel_size_local and parallel.node_rank_within_dp == 0
    )
    settings = (read_setup if has_scheduler else read_worker_setup)(vllm_config).settings
    if has_scheduler:
        fingerprint.check_early(vllm_config, settings)
    if importlib.util.find_spec("nixl") is None:
        raise SetupError(f"NIXL is not installed. {INSTALL_NIXL}")
    if parallel.data_parallel_backend == "ray" and not (settings.insecure or os.environ.get(SECRET_VARIABLE)):
        warn_once(
            "Under Ray data parallel each engine listens on its node's address, and so needs "
            f"{SECRET_VARIABLE}. Set it for this command, unless the Ray cluster was started with it."
        )


def receives(transfer: Any, settings: Settings) -> bool:
    """Whether the engine loads KV. With bidirectional_kv_xfer or share_prefixes a producer does too.

    vLLM keeps the blocks of a step in flight from being reused only on a consumer. On a producer each load's
    fence waits for that step instead: see `Engine.frees_only_idle_blocks`.
    """
    return bool(transfer.is_kv_consumer or settings.bidirectional_kv_xfer or settings.share_prefixes)


def transfer_path(transfer: Any, cache_device: str, path: TransferPath) -> TransferPath:
    """The configured path, or the one that kv_buffer_device selects."""
    buffer_device = str(transfer.kv_buffer_device).strip().lower()
    if buffer_device == cache_device:
        return path
    if buffer_device != "cpu":
        raise SetupError(
            f"kv_buffer_device is {buffer_device!r}, but the KV cache is on {cache_device!r}. "
            'Remove it, or set it to "cpu".'
        )
    if path is TransferPath.DIRECT:
        raise SetupError(
            'transfer_path "direct" cannot go through kv_buffer_device "cpu". Remove one of them.'
        )
    return TransferPath.HOST


def _have_ray_copy(variable: str) -> None:
    """Adds a variable to those that vLLM copies from the driver to engines that are Ray actors."""
    listed = [name.strip() for name in os.environ.get(RAY_COPIES_VARIABLE, "").split(",") if name.strip()]
    os.environ[RAY_COPIES_VARIABLE] = ",".join(dict.fromkeys([*listed, variable]))


def _ucx_params(vllm_config: Any, settings: Settings) -> dict[str, str]:
    """Returns `ucx_backend_params`, plus what sleep mode needs to free GPU memory that UCX has registered."""
    params, model = dict(settings.ucx_backend_params), vllm_config.model_config
    registers_gpu = (
        vllm_config.device_config.device_type == "cuda" and settings.transfer_path is not TransferPath.HOST
    )
    if registers_gpu and model is not None and model.enable_sleep_mode:
        given = [entry for entry in params.get("engine_config", "").split(",") if entry.strip()]
        names = {entry.partition("=")[0].strip() for entry in given}
        added = [f"{name}={value}" for name, value in _UCX_FOR_SLEEP.items() if name not in names]
        params["engine_config"] = ",".join([*given, *added])
        if (transports := os.environ.get("UCX_TLS")) and _allows_cuda_ipc(transports):
            warn_once(
                f"UCX_TLS={transports} allows cuda_ipc, so a sleep frees no memory that a peer has mapped "
                "over NVLink. Unset UCX_TLS, or leave cuda_ipc out of it."
            )
    return params


def _allows_cuda_ipc(transports: str) -> bool:
    is_listed = bool({"all", "cuda", "cuda_ipc"} & set(transports.removeprefix("^").split(",")))
    return is_listed != transports.startswith("^")
