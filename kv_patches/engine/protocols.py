"""The engine's objects, as far as the rules use them. What only some releases have is in `releases`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")


class Request(Protocol):
    request_id: str
    client_index: int
    status: Enum
    resumable: bool
    is_prefill_chunk: bool
    use_structured_output: bool
    spec_token_ids: list[int]
    max_tokens: int
    num_tokens: int
    num_prompt_tokens: int
    num_output_tokens: int
    num_computed_tokens: int
    num_output_placeholders: int
    num_preemptions: int
    kv_transfer_params: Any
    lora_request: Any
    mm_features: Sequence[Any]
    block_hashes: list[bytes]
    skip_reading_prefix_cache: bool
    prompt_token_ids: list[int] | None
    prompt_embeds: Any
    all_token_ids: Sequence[int]
    sampling_params: Any
    arrival_time: float
    cache_salt: str | None

    def __lt__(self, other: "Request") -> bool: ...
    def is_finished(self) -> bool: ...
    def update_block_hashes(self) -> None: ...


class RequestQueue(Protocol):
    def __iter__(self) -> Iterator[Request]: ...
    def __len__(self) -> int: ...
    def peek_request(self) -> Request: ...
    def pop_request(self) -> Request: ...
    def prepend_request(self, request: Request) -> None: ...
    def remove_request(self, request: Request) -> None: ...
    def remove_requests(self, requests: Iterable[Request]) -> None: ...


class Block(Protocol):
    block_id: int
    block_hash: bytes | None
    is_null: bool
    ref_cnt: int

    def reset_hash(self) -> None: ...


class KVCacheBlocks(Protocol):
    blocks: Sequence[Sequence[Block]]


class BlockPool(Protocol):
    blocks: list[Block]
    null_block: Block
    hash_block_size: int

    def get_num_free_blocks(self) -> int: ...
    def touch(self, blocks: Sequence[Block]) -> None: ...
    def free_blocks(self, ordered_blocks: Iterable[Block]) -> None: ...


class CacheGroupManager(Protocol):
    block_size: int

    def get_num_skipped_tokens(self, num_computed_tokens: int) -> int: ...


class KVCacheCoordinator(Protocol):
    single_type_managers: Sequence[CacheGroupManager]
    get_num_blocks_to_allocate: Callable[..., int]
    find_longest_cache_hit: Callable[[list[bytes], int], tuple[Sequence[Sequence[Block]], int]]


class KVCacheManager(Protocol):
    block_pool: BlockPool
    coordinator: KVCacheCoordinator
    empty_kv_cache_blocks: KVCacheBlocks

    def get_blocks(self, request_id: str) -> KVCacheBlocks: ...
    def get_block_ids(self, request_id: str) -> Sequence[list[int]]: ...
    def evict_blocks(self, block_ids: set[int]) -> None: ...
    def free(self, request: Request) -> None: ...


class NewRequestData(Protocol):
    req_id: str
    prompt_token_ids: list[int] | None
    mm_features: Sequence[Any]
    block_ids: Sequence[list[int]]
    num_computed_tokens: int


class CachedRequestData(Protocol):
    req_ids: list[str]
    new_block_ids: list[Sequence[list[int]] | None]
    num_computed_tokens: list[int]
    num_output_tokens: list[int]
    resumed_req_ids: set[str]
    all_token_ids: dict[str, list[int]]


class SchedulerOutput(Protocol):
    num_scheduled_tokens: dict[str, int]
    total_num_scheduled_tokens: int
    scheduled_new_reqs: list[NewRequestData]
    scheduled_cached_reqs: CachedRequestData
    scheduled_spec_decode_tokens: dict[str, list[int]]
    num_common_prefix_blocks: list[int]
    preempted_req_ids: set[str] | None
    finished_req_ids: set[str]


class KVConnectorOutput(Protocol):
    finished_recving: Iterable[str] | None
    finished_sending: Iterable[str] | None


class ModelRunnerOutput(Protocol):
    req_ids: list[str]
    req_id_to_index: dict[str, int]
    sampled_token_ids: list[list[int]]
    num_nans_in_logits: dict[str, int] | None
    kv_connector_output: Any


class DraftTokenIds(Protocol):
    req_ids: list[str]
    draft_token_ids: list[list[int]]


class EngineCoreOutput(Protocol):
    request_id: str
    new_token_ids: list[int]
    finished: bool
    finish_reason: Enum | None


class EngineCoreOutputs(Protocol):
    outputs: list[EngineCoreOutput]


OutputsByClient = Mapping[int, EngineCoreOutputs]
Offer = tuple[int | None, bool]
"""The tokens that a connector can load, and whether it loads them asynchronously."""
SaveAnswer = tuple[bool, object]
"""Whether a connector saves a finished request, and its `kv_transfer_params`."""


class Scheduler(Protocol):
    vllm_config: Any
    connector: object | None
    kv_cache_manager: KVCacheManager
    policy: Enum
    pause_state: Enum
    _pause_state: Enum
    max_model_len: int
    max_num_scheduled_tokens: int
    num_lookahead_tokens: int
    recompute_kv_load_failures: bool
    requests: dict[str, Request]
    running: list[Request]
    waiting: RequestQueue
    skipped_waiting: RequestQueue
    finished_req_ids_dict: dict[int, set[str]] | None
    finished_recving_kv_req_ids: set[str]
    failed_recving_kv_req_ids: set[str]

    def has_unfinished_requests(self) -> bool: ...
    def finish_requests(self, request_ids: str, finished_status: Enum) -> object: ...
    def _preempt_request(self, request: Request, timestamp: float) -> None: ...
    def _free_blocks(self, request: Request) -> None: ...
    def _update_waiting_for_remote_kv(self, request: Request) -> None: ...
