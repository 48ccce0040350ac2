"""A store connector's objects, as far as the patches use them."""

import queue
from collections.abc import Sequence
from typing import Any, Protocol

Tables = Sequence[list[int]]
"""A request's blocks in each cache group."""
Results = Sequence[int] | None
"""The store's code for each key of a call."""


class LoadSpec(Protocol):
    vllm_cached_tokens: int
    can_load: bool


class StoreJob(Protocol):
    """The connector's `ReqMeta`: a load, a save, or both."""

    req_id: str
    can_save: bool | None
    token_len_chunk: int
    load_spec: LoadSpec | None
    block_ids: Tables | list[int]


class StoreMetadata(Protocol):
    requests: list[StoreJob]
    preempted_req_ids: set[str]


class StoreTracker(Protocol):
    req_id: str
    token_len: int


class StoreScheduler(Protocol):
    load_specs: dict[str, LoadSpec]
    _request_trackers: dict[str, StoreTracker]


class TransferThread(Protocol):
    request_queue: "queue.Queue[StoreJob]"

    def set_finished_request(self, req_id: str) -> None: ...
    def dec_stored_request(self, req_id: str) -> None: ...
    def delete_finished_stored_request(self, req_id: str) -> None: ...


class StoreWorker(Protocol):
    kv_send_thread: TransferThread | None
    block_size: int


class StoreConnector(Protocol):
    connector_scheduler: Any
    connector_worker: StoreWorker
