"""The objects of vLLM's `MooncakeConnector`, as far as the rules use them."""

import asyncio
from typing import Any, Protocol

Blocks = list[int] | list[list[int]]
"""A request has one list of blocks on 0.18, and later one for each cache group."""
Workers = dict[int, dict[int, str]]
"""The addresses of a prefill engine's workers, by TP rank and PP rank."""


class XferMetadata(Protocol):
    """A pull: the message in which a decode rank asks a prefill worker for KV."""

    remote_tp_rank: int
    remote_tp_size: int
    req_blocks: dict[str, tuple[str, Blocks]]


class XferResponse(Protocol):
    """An answer to a pull, for some of its requests."""

    status: int
    ok_reqs: list[str] | None
    err_reqs: list[str] | None
    err_msg: str | None


class RouterSocket(Protocol):
    async def send_multipart(self, frames: tuple[bytes, bytes]) -> None: ...


class PullMeta(Protocol):
    """A decode rank's record of one request's load."""

    local_block_ids: Blocks
    remote_engine_id: str
    remote_bootstrap_addr: str
    pull_tasks_count: int


PullMetas = dict[str, PullMeta]


class SendMeta(Protocol):
    """A prefill worker's record of one transfer id."""

    p_req_id: str
    transfer_id: str
    ready: asyncio.Event
    need_send: int
    sent: int
    sending: int


class VllmMooncakeStep(Protocol):
    """The connector's metadata for one step."""

    reqs_to_recv: dict[str, PullMetas]
    reqs_to_send: dict[str, tuple[str, Blocks]]
    reqs_not_processed: set[str]


class VllmMooncakeWorker(Protocol):
    vllm_config: Any
    kv_cache_config: Any
    device_kv_caches: dict[str, Any]
    tp_rank: int
    tp_size: int
    pp_size: int
    rpc_port: int
    async_zmq_ctx: Any
    sender_loop: asyncio.AbstractEventLoop
    receiver_loop: asyncio.AbstractEventLoop
    reqs_need_send: dict[str, SendMeta]
    finished_sending_reqs: set[str]
    finished_recving_reqs: set[str]
    _encoder: Any
    _xfer_meta_decoder: Any
    _xfer_resp_decoder: Any
    _remote_agents: dict[str, Workers]
    _tp_size: dict[str, int]

    def receive_kv(self, remote_engine_id: str, pull_metas: PullMetas) -> None: ...
    async def record_send_reqs(self, metadata: VllmMooncakeStep) -> None: ...
    async def _connect_to_prefiller_bootstrap(self, remote_bootstrap_addr: str) -> None: ...
