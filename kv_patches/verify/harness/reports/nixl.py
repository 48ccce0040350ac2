"""vLLM's NIXL connector on a decode rank. NIXL's own library is scripted."""

import dataclasses
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.platforms import current_platform

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.reports.decoder import BLOCK_SIZE, Decoder, only_rank, remote_parameters

TRANSFER = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_buffer_device": "cpu"}
CONNECTOR = KVConnectorFactory.get_connector_class(KVTransferConfig(**TRANSFER))
_home = sys.modules[CONNECTOR.__module__]
_worker_class = getattr(_home, "NixlPullConnectorWorker", None) or _home.NixlConnectorWorker
_worker_module = sys.modules[_worker_class.__mro__[-2].__module__]


@dataclasses.dataclass(eq=False)
class NixlRead:
    """A transfer handle."""

    state: str = "PROC"
    releasable: bool = True
    releases: int = 0


class Agent:
    def __init__(self, *args: object) -> None:
        """It has no state but that of its handles."""

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        return {}

    def check_xfer_state(self, read: NixlRead) -> str:
        return read.state

    def get_xfer_telemetry(self, read: NixlRead) -> Any:
        return SimpleNamespace(xferDuration=1, postDuration=1, totalBytes=1, descCount=1)

    def release_xfer_handle(self, read: NixlRead) -> None:
        if not read.releasable:
            raise RuntimeError("NIXL_ERR_REPOST_ACTIVE")
        read.releases += 1


def make_connector(decoder: Decoder) -> Any:
    setup = dataclasses.replace(decoder.setup, transfer=TRANSFER)
    config = engine.make_config(setup)
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    with (
        only_rank(_worker_module, config, NixlWrapper=Agent, nixl_agent_config=None),
        # On a CPU, the worker would pin this process to one core.
        mock.patch.object(type(current_platform), "discover_numa_topology", list, create=True),
    ):
        connector = CONNECTOR(config, KVConnectorRole.WORKER, engine.make_cache_config(setup))
    # What a handshake with a prefill server of the same layout leaves behind.
    peer = SimpleNamespace(remote_block_size=BLOCK_SIZE, remote_physical_blocks_per_logical=1)
    topology = SimpleNamespace(
        get_engine_info=lambda engine_id: peer,
        block_size_ratio=lambda block_size: 1,
        block_size_ratio_from_engine_id=lambda engine_id: 1,
    )
    connector.connector_worker.transfer_topo = connector.connector_worker.kv_topo = topology
    return connector


def metadata_of(request_id: str, groups: list[list[int]]) -> Any:
    metadata = _home.NixlConnectorMetadata()
    metadata.add_new_req_to_recv(request_id, groups, remote_parameters(request_id, groups, 0))
    return metadata


def start_reads(connector: Any, request_id: str, groups: list[list[int]], count: int = 1) -> list[NixlRead]:
    """Leaves the worker as it is once it has posted a load's reads, one for each prefill rank."""
    worker, reads = connector.connector_worker, [NixlRead() for _ in range(count)]
    worker._recving_metadata.update(metadata_of(request_id, groups).reqs_to_recv)
    worker._recving_transfers[request_id].extend(reads)
    return reads
