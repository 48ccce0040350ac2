"""A KV connector whose peer is scripted. It only notes what the scheduler asks of it."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.request import RequestStatus

Tables = tuple[list[int], ...]


def transfer(role: str) -> dict[str, Any]:
    """`Setup.transfer` for a server with this role."""
    return {"kv_connector": "PeerConnector", "kv_connector_module_path": __name__, "kv_role": role}


class _NoMetadata(KVConnectorMetadata):
    pass


class PeerConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.loads: list[tuple[Any, Tables, range]] = []
        """Each request, its blocks and the positions to fill."""
        self.hand_offs: list[tuple[Any, Tables]] = []

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        remote = (request.kv_transfer_params or {}).get("do_remote_prefill")
        count = max(0, request.num_prompt_tokens - 1 - num_computed_tokens) if remote else 0
        return count, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        (request.kv_transfer_params or {}).pop("do_remote_prefill", None)
        if num_external_tokens:
            end = request.num_prompt_tokens - 1
            self.loads.append((request, blocks.get_block_ids(), range(end - num_external_tokens, end)))

    def request_finished_all_groups(
        self, request: Any, block_ids: Tables
    ) -> tuple[bool, dict[str, Any] | None]:
        wanted = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not wanted or request.status == RequestStatus.FINISHED_ABORTED:
            return False, None
        self.hand_offs.append((request, block_ids))
        return True, {"remote_block_ids": block_ids}

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        return _NoMetadata()

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None: ...
    def wait_for_layer_load(self, *args: Any, **kwargs: Any) -> None: ...
    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None: ...
    def wait_for_save(self) -> None: ...
