"""What passes between the scheduler side and the worker side through vLLM.

Block tables are not among it: the control thread sends a worker those that it needs, with each order.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from nixl_connector.transport.endpoints import WorkerEndpoint


@dataclass(frozen=True)
class NixlHandshakeMetadata(KVConnectorHandshakeMetadata):
    endpoint: WorkerEndpoint
    fingerprint: dict[str, str]  # As they stand in the worker's configuration, once the model is built.


class SaveFence(NamedTuple):
    """Blocks that the step makes final. They are offered once every worker has passed the fence."""

    fence: int
    cached: bool = False  # They were final before the step, and need not wait for its forward pass.


class RecvFence(NamedTuple):
    """A load. Its blocks are written once every worker has passed the fence, and so is done with them."""

    fence: int
    zero: tuple[tuple[int, int], ...] = ()  # (group, block) for pages that the load may fill only in part.
    idle: bool = False  # No queued work touches the blocks, so the fence need not wait for the device.


@dataclass
class NixlConnectorMetadata(KVConnectorMetadata):
    saves: list[SaveFence] = field(default_factory=list)
    recvs: list[RecvFence] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # Requests that every worker reports as failed.
    wants_answer: bool = False


class EmptyWorkerMetadata(KVConnectorWorkerMetadata):
    """Says nothing. Without some output from a worker, vLLM skips the hook in which loads are completed."""

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "EmptyWorkerMetadata":
        return self
