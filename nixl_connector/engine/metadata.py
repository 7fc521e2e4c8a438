"""What passes between the scheduler side and the worker side through vLLM.

Block tables are not among it: the control thread sends a worker those that it needs, with each order.
"""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from nixl_connector.handoff.scheduler.core import RecvFence, SaveFence
from nixl_connector.transport.endpoints import WorkerEndpoint


@dataclass(frozen=True)
class NixlHandshakeMetadata(KVConnectorHandshakeMetadata):
    """What a worker tells the scheduler side at start-up."""

    endpoint: WorkerEndpoint
    fingerprint: dict[str, str]  # As it stands in the worker's configuration, once the model is built.


@dataclass
class NixlConnectorMetadata(KVConnectorMetadata):
    """What `build_connector_meta` tells the workers about one step."""

    saves: list[SaveFence] = field(default_factory=list)
    recvs: list[RecvFence] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # Requests that every worker reports as failed.
    wants_output: bool = False  # Loads are under way, so the workers return an `EmptyWorkerMetadata`.


class EmptyWorkerMetadata(KVConnectorWorkerMetadata):
    """Makes vLLM call `update_connector_output`, which it skips in a step where no worker has any output."""

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "EmptyWorkerMetadata":
        return self
