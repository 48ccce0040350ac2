"""Has a prefill worker write the right bytes, or none, when the two servers are laid out differently.

Symptom: with TP above the number of KV heads on one side, tokens are wrong or every pull fails. With unequal
PP nothing is served. A hybrid model gets wrong tokens with unequal TP.

Cause: the connector takes the ranks of a TP group either for copies of each other, or for all different. It
expects a decode stage to have each layer of a prefill stage, and cuts any page into equal slices.

Rules:
1. A decode rank gets each of its KV heads from one of the ranks that it asks (`dcp.routes.head_copy`).
2. It gets the layers that both stages have. A prefill rank keeps the KV until every decode stage has asked.
3. A copy never goes beyond its kernel block.
4. A page that is not a row of whole heads is not cut. The pull is refused, and the prefill request freed.
"""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from itertools import compress
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from kv_patches.connectors.mooncake.pairing import ShardedPull, refuse
from kv_patches.connectors.mooncake.pull_fields import MODULE, WORKER, add_field
from kv_patches.connectors.mooncake.refusing_socket import AnsweringWorker, RouterSocket
from kv_patches.dcp.layout import Layout
from kv_patches.dcp.routes import head_copy
from kv_patches.runtime import (
    VLLM,
    Cure,
    Hook,
    Message,
    Patch,
    Side,
    defines,
    members,
    mentions,
    own_class,
    release,
    state_of,
    wrap,
)
from kv_patches.scheduler.releases import expects

_PP_SIZE = "remote_pp_size"
"""The field that vLLM has from 0.30, so either side may be such a stock server."""
_SPECS = "vllm.v1.kv_cache_interface"
_KNOWS_LAYERS = defines(f"{MODULE}:_align_transfer_regions") | release(VLLM, ">=0.24")
_KNOWS_PAGES = defines(f"{MODULE}:{WORKER}._layer_specs") | release(VLLM, ">=0.25")


class LaidOutWorker(AnsweringWorker, Protocol):
    vllm_config: Any
    tp_rank: int
    tp_size: int
    pp_size: int
    _layer_specs: dict[str, Any]


class _LaidOutPull(ShardedPull, Protocol):
    remote_tp_size: int


class _LayerRegion(Protocol):
    layer_name: str


class _CountedSend(Protocol):
    need_send: int


class _ModelCache:
    """What a worker knows of its own cache when it is built."""

    def __init__(self, worker: LaidOutWorker) -> None:
        from vllm.v1.kv_cache_interface import MambaSpec

        model, specs = worker.vllm_config.model_config, getattr(worker, "_layer_specs", {}).values()
        states = [spec for spec in specs if isinstance(spec, MambaSpec)]
        self.heads: int | None = None if model.use_mla or states else model.get_total_num_kv_heads()
        self._splits_state = any(not getattr(spec, "tp_replicated", False) for spec in states)
        self._is_nvfp4 = worker.vllm_config.cache_config.cache_dtype.startswith("nvfp4")
        self._is_padded = any(map(_is_padded, specs))

    def objection(self, tp: int, other_tp: int) -> str | None:
        if self._splits_state and tp != other_tp:
            return "Mamba state cannot be split another way; use the same TP on both sides"
        cuts_pages = self.heads and min(tp, self.heads) != min(other_tp, self.heads)
        if cuts_pages and (self._is_padded or self._is_nvfp4):
            pages = "NVFP4" if self._is_nvfp4 else "padded"
            return f"{pages} KV pages cannot be cut into heads; use the same TP on both sides"
        return None


def _is_padded(spec: Any) -> bool:
    padded = getattr(spec, "page_size_padded", None)
    return bool(padded and padded > dataclasses.replace(spec, page_size_padded=None).page_size_bytes)


class _Serving(NamedTuple):
    heads: int | None
    decode_stages: int
    """How many ask this rank. Under equal PP it is only its own."""


_serving: ContextVar[_Serving] = ContextVar("serving")
"""Set in the task that answers a pull."""


def _on_init(inner: Callable[[], None], worker: LaidOutWorker) -> None:
    inner()
    state_of(worker, _ModelCache)


async def _send(
    inner: Callable[[bytes, RouterSocket, _LaidOutPull], Awaitable[None]],
    worker: LaidOutWorker,
    identity: bytes,
    sock: RouterSocket,
    meta: _LaidOutPull,
) -> None:
    cache, stages = state_of(worker, _ModelCache), getattr(meta, _PP_SIZE, None) or 1
    if reason := cache.objection(worker.tp_size, meta.remote_tp_size):
        sock = refuse(worker, sock, meta, f"from TP{worker.tp_size} to TP{meta.remote_tp_size}: {reason}")
    own_stages = worker.vllm_config.parallel_config.pipeline_parallel_size
    _serving.set(_Serving(cache.heads, 1 if stages == own_stages else stages))
    await inner(identity, sock, meta)


def _check_lengths(
    inner: Callable[[object, object, int, int, bool], str | None],
    local_regions: object,
    remote_regions: object,
    local_tp_size: int,
    remote_tp_size: int,
    producer_cache_replicated: bool,
) -> str | None:
    heads = _serving.get(_Serving(None, 1)).heads
    if heads and local_tp_size != remote_tp_size:
        return inner(
            local_regions, remote_regions, min(local_tp_size, heads), min(remote_tp_size, heads), False
        )
    return inner(local_regions, remote_regions, local_tp_size, remote_tp_size, producer_cache_replicated)


def _plan_heads(
    inner: Callable[[int, int, int, int], tuple[bool, int, int, int]],
    worker: LaidOutWorker,
    local_kv_block_len: int,
    remote_kv_block_len: int,
    remote_tp_rank: int,
    remote_tp_size: int,
) -> tuple[bool, int, int, int]:
    """Whether to write, the offsets in the two blocks, and the length."""
    heads = None if worker.tp_size == remote_tp_size else state_of(worker, _ModelCache).heads
    if not heads or max(worker.tp_size, remote_tp_size) < heads:
        return inner(local_kv_block_len, remote_kv_block_len, remote_tp_rank, remote_tp_size)
    prefill = Layout(worker.tp_size)
    source, destination, count = head_copy(
        heads, prefill, worker.tp_rank, Layout(remote_tp_size), remote_tp_rank
    )
    head_len = local_kv_block_len // len(prefill.heads(worker.tp_rank, heads))
    return count > 0, source * head_len, destination * head_len, count * head_len


def _align_shared_layers(
    inner: Callable[[Sequence[_LayerRegion], Sequence[_LayerRegion]], object],
    local_regions: Sequence[_LayerRegion],
    remote_regions: Sequence[_LayerRegion],
) -> object:
    if _serving.get(_Serving(None, 1)).decode_stages > 1:
        wanted = {region.layer_name for region in remote_regions}
        local_regions = [region for region in local_regions if region.layer_name in wanted]
    return inner(local_regions, remote_regions)


def _await_each_stage(
    inner: Callable[[_CountedSend], None], worker: LaidOutWorker, send_meta: _CountedSend
) -> None:
    inner(send_meta)
    send_meta.need_send *= _serving.get(_Serving(None, 1)).decode_stages


def _keep_within_blocks(
    inner: Callable[[list[int], list[int], list[int]], object],
    worker: LaidOutWorker,
    base_addrs: list[int],
    block_lens: list[int],
    kv_block_lens: list[int],
) -> object:
    """The connector takes the length of a whole block for that of each of its kernel blocks."""
    return inner(base_addrs, block_lens, list(map(min, kv_block_lens, block_lens)))


def _keep_own_layers(
    inner: Callable[..., object], worker: LaidOutWorker, *columns: Sequence[object] | None
) -> object:
    """The connector looks each of the decode stage's layers up among its own. The fourth list names them."""
    is_own = [name in worker._layer_specs for name in columns[3] or ()]
    return inner(*(column and list(compress(column, is_own)) for column in columns))


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, WORKER), "__init__", _on_init)
    wrap(own_class(module, WORKER), "send_kv_to_decode", _send)


def _apply_heads(module: ModuleType) -> None:
    wrap(module, "_validate_asymmetric_region_lengths", _check_lengths)
    wrap(own_class(module, WORKER), "_get_sender_transfer_plan", _plan_heads)


def _apply_stages(module: ModuleType) -> None:
    wrap(module, "_align_transfer_regions", _align_shared_layers)
    wrap(own_class(module, WORKER), "resolve_need_send", _await_each_stage)


def _apply_kernel_blocks(module: ModuleType) -> None:
    wrap(own_class(module, WORKER), "_get_transfer_regions", _keep_within_blocks)


def _apply_own_layers(module: ModuleType) -> None:
    wrap(own_class(module, WORKER), "_get_transfer_regions", _keep_own_layers)


_LACKS_STAGES = _KNOWS_LAYERS & ~defines(f"{MODULE}:MooncakeXferMetadata.{_PP_SIZE}")

PATCH = Patch(
    name="worker.mooncake-layouts",
    symptom="With Mooncake, unequal TP or PP gives wrong tokens or is never served",
    upstream=(
        Cure("https://github.com/vllm-project/vllm/pull/52516"),
        Cure("https://github.com/vllm-project/vllm/pull/56033"),
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.19"),
    not_needed={
        "its MooncakeConnector takes only equal TP, and no PP": ~defines(f"{MODULE}:_get_tp_ratio")
        & release(VLLM, ">=0.18,<0.19")
    },
    hooks=(
        Hook(
            MODULE,
            _apply,
            (
                *members(
                    WORKER,
                    "__init__(...)",
                    "send_kv_to_decode(identity, sock, meta)",
                    "vllm_config",
                    "tp_rank",
                    "tp_size",
                    "_encoder",
                    "_xfer_resp_decoder",
                ),
                *members("MooncakeXferMetadata", "req_blocks", "remote_tp_rank", "remote_tp_size"),
                *members("vllm.config.model:ModelConfig", "use_mla", "get_total_num_kv_heads()"),
                "vllm.config.cache:CacheConfig.cache_dtype",
                *members(f"{_SPECS}:MambaSpec", "page_size_padded", "page_size_bytes"),
            ),
        ),
        expects(f"{MODULE}:{WORKER}._layer_specs", where=_KNOWS_PAGES),
        expects(f"{_SPECS}:MambaSpec.tp_replicated", where=release(VLLM, ">=0.35")),
        Hook(
            MODULE,
            _apply_heads,
            (
                "_validate_asymmetric_region_lengths(local_regions, remote_regions, local_tp_size, "
                "remote_tp_size, producer_cache_replicated)",
                f"{WORKER}._get_sender_transfer_plan(local_kv_block_len, remote_kv_block_len, "
                "remote_tp_rank, remote_tp_size)",
            ),
            when=~mentions(f"{MODULE}:_compute_sender_transfer_plan", "total_num_kv_heads"),
        ),
        dataclasses.replace(
            add_field(_PP_SIZE, int, lambda worker, pull: worker.pp_size), when=_LACKS_STAGES
        ),
        Hook(
            MODULE,
            _apply_stages,
            (
                "_align_transfer_regions(local_regions, remote_regions)",
                "TransferRegion.layer_name",
                *members(WORKER, "resolve_need_send(send_meta, ...)", "pp_size"),
                "SendBlockMeta.need_send",
            ),
            when=_LACKS_STAGES,
        ),
        Hook(
            MODULE,
            _apply_own_layers,
            (
                f"{WORKER}._get_transfer_regions(base_addrs, block_lens, kv_block_lens, layer_names, "
                "layer_indices, group_indices)",
            ),
            when=_LACKS_STAGES & mentions(f"{MODULE}:{WORKER}._get_transfer_regions", "_layer_specs"),
        ),
        Hook(
            MODULE,
            _apply_kernel_blocks,
            (f"{WORKER}._get_transfer_regions(base_addrs, block_lens, kv_block_lens, ...)",),
            when=_KNOWS_PAGES
            & ~mentions(f"{MODULE}:{WORKER}.register_kv_caches", "_physical_blocks_per_logical_kv_block"),
        ),
    ),
    connector="MooncakeConnector",
    messages=(
        "Mooncake source KV region length does not match the consumer TP ratio",
        Message(
            "Mooncake producer registered layer has no matching consumer occurrence",
            cause="The decode server's PP stages have other layers than the prefill server's",
            side=Side.BOTH,
        ),
    ),
    cause="The decode server has more TP ranks than there are KV heads, or another block size or cache type",
    side=Side.PREFILL,
)
