"""Has a prefill worker write the right bytes, or none, when the two servers are laid out differently.

Symptom: with TP above the number of KV heads on one side, tokens are wrong or every pull fails. With unequal
PP nothing is served. A hybrid model gets wrong tokens with unequal TP, and any model if its kernel
splits blocks.

Cause: the connector takes the ranks of a TP group either for copies of each other, or for all different. It
expects a decode stage to have each layer of a prefill stage, and cuts any page into equal slices.

Rules:
1. A decode rank gets each of its KV heads from one of the ranks that it asks (`dcp.routes.head_copy`).
2. It gets the layers that both stages have. A prefill rank keeps the KV until every decode stage has asked.
3. A block that the kernel splits is copied as its kernel blocks, and no copy goes beyond one of those.
4. A page that is not a row of whole heads is not cut, and an MLA page is not put into a larger one. The pull
   is refused, and the prefill request freed.
"""

import dataclasses
from collections.abc import Awaitable, Sequence
from itertools import compress
from typing import Any

from kv_patches.connectors.mooncake import releases
from kv_patches.connectors.mooncake.messages import Answering, answering
from kv_patches.connectors.mooncake.protocols import SendMeta, VllmMooncakeWorker, XferMetadata
from kv_patches.dcp.layout import Layout
from kv_patches.dcp.routes import head_copy
from kv_patches.runtime import VLLM, Cure, Inner, Message, Patch, Side, defines, release, state_of
from kv_patches.transfer.handoff import layouts


def has_several_heads(worker: VllmMooncakeWorker) -> bool:
    """For `state_of`, when the worker is built."""
    model = worker.vllm_config.model_config
    return bool(not model.use_mla and model.get_total_num_kv_heads() > worker.tp_size)


def _has_tokens_first(worker: VllmMooncakeWorker) -> bool:
    """Whether a page mixes its heads. With one head on a rank, as with MLA, the order makes no difference."""
    order = releases.page_order(worker) or "HN"
    return order.find("N") < order.find("H") and state_of(worker, has_several_heads)


def of_pages(worker: VllmMooncakeWorker) -> dict[str, str]:
    """What a worker adds to the layout in a fingerprint."""
    order, length = "NHD" if _has_tokens_first(worker) else "HND", releases.uncompared_length(worker)
    return layouts.stated({"VLLM_KV_CACHE_LAYOUT": order, "the attention backend's page length": length})


class RankCache:
    """What a prefill worker knows of its own cache when it is built."""

    def __init__(self, worker: VllmMooncakeWorker) -> None:
        from vllm.v1.kv_cache_interface import MambaSpec

        self._worker, self._specs, model = (
            worker,
            releases.layer_specs(worker),
            worker.vllm_config.model_config,
        )
        states = [spec for spec in self._specs.values() if isinstance(spec, MambaSpec)]
        self.heads: int | None = None if model.use_mla or states else model.get_total_num_kv_heads()
        self.has_whole_pages = model.use_mla and not states
        self._splits_state = not all(map(releases.is_replicated, states))
        self._is_nvfp4 = worker.vllm_config.cache_config.cache_dtype.startswith("nvfp4")
        self._is_padded = any(map(releases.is_padded, self._specs.values()))

    def check(
        self, inner: Inner[Awaitable[None]], identity: bytes, sock: Answering, meta: XferMetadata
    ) -> Any:
        tp, other_tp = self._worker.tp_size, meta.remote_tp_size
        if reason := self._objection(tp, other_tp):
            sock.refuse_layout(f"from TP{tp} to TP{other_tp}: {reason}; use the same TP on both sides")
        return inner(identity, sock, meta)

    def _objection(self, tp: int, other_tp: int) -> str | None:
        if self._splits_state and tp != other_tp:
            return "Mamba state cannot be split another way"
        cuts_pages = self.heads and min(tp, self.heads) != min(other_tp, self.heads)
        if cuts_pages and (self._is_padded or self._is_nvfp4):
            return f"{'NVFP4' if self._is_nvfp4 else 'padded'} KV pages cannot be cut into heads"
        if cuts_pages and _has_tokens_first(self._worker):
            return "KV pages with VLLM_KV_CACHE_LAYOUT=NHD cannot be cut into heads"
        return None

    def name_kernel_blocks(
        self, inner: Inner[object], ready_reqs: Sequence[tuple[str, Any]], agent_meta: Any
    ) -> object:
        """The connector would take the id of a block for that of a kernel block."""
        import msgspec

        cache = next(iter(self._worker.device_kv_caches.values()))
        parts = len(cache[0] if len(cache) == 2 else cache) // self._worker.kv_cache_config.num_blocks
        if parts < 2:
            return inner(ready_reqs, agent_meta)

        def split(groups: list[list[int]]) -> list[list[int]]:
            return [[block * parts + part for block in group for part in range(parts)] for group in groups]

        held = [
            (name, dataclasses.replace(send, local_block_ids=split(send.local_block_ids)))
            for name, send in ready_reqs
        ]
        asked = {
            name: (transfer_id, split(groups))
            for name, (transfer_id, groups) in agent_meta.req_blocks.items()
        }
        return inner(held, msgspec.structs.replace(agent_meta, req_blocks=asked))

    def plan_heads(
        self,
        inner: Inner[tuple[bool, int, int, int]],
        local_kv_block_len: int,
        remote_kv_block_len: int,
        remote_tp_rank: int,
        remote_tp_size: int,
    ) -> tuple[bool, int, int, int]:
        """Whether to write, the offsets in the two blocks, and the length."""
        heads, rank, tp = self.heads, self._worker.tp_rank, self._worker.tp_size
        if tp == remote_tp_size or not heads or max(tp, remote_tp_size) < heads:
            return inner(local_kv_block_len, remote_kv_block_len, remote_tp_rank, remote_tp_size)
        source, destination, count = head_copy(
            heads, Layout(tp), rank, Layout(remote_tp_size), remote_tp_rank
        )
        head_len = local_kv_block_len // len(Layout(tp).heads(rank, heads))
        return count > 0, source * head_len, destination * head_len, count * head_len

    def await_each_stage(self, inner: Inner[None], send_meta: SendMeta) -> None:
        inner(send_meta)
        send_meta.need_send *= _asking_stages()

    def keep_within_blocks(
        self, inner: Inner[object], base_addrs: list[int], block_lens: list[int], kv_block_lens: list[int]
    ) -> object:
        """The connector takes the length of a whole block for that of each of its kernel blocks."""
        return inner(base_addrs, block_lens, list(map(min, kv_block_lens, block_lens)))

    def keep_own_layers(self, inner: Inner[object], *columns: Sequence[object] | None) -> object:
        """The connector looks up the decode stage's layers among its own. The fourth list names them."""
        is_own = [name in self._specs for name in columns[3] or ()]
        return inner(*(column and list(compress(column, is_own)) for column in columns))


def stages(worker: VllmMooncakeWorker, pull: object) -> int:
    return worker.pp_size


def _asking_stages() -> int:
    """How many decode stages ask this rank. Under equal PP it is only its own."""
    answer = answering.get(None)
    count = releases.decode_stages(answer.pull) if answer else 1
    return 1 if answer and count == answer.worker.pp_size else count


def check_lengths(
    inner: Inner[str | None],
    local_regions: object,
    remote_regions: object,
    local_tp_size: int,
    remote_tp_size: int,
    producer_cache_replicated: bool,
) -> str | None:
    answer = answering.get(None)
    if answer and (heads := state_of(answer.worker, RankCache).heads):
        return inner(
            local_regions, remote_regions, min(local_tp_size, heads), min(remote_tp_size, heads), False
        )
    return inner(local_regions, remote_regions, local_tp_size, remote_tp_size, producer_cache_replicated)


def refuse_larger_pages(
    inner: Inner[str | None], local_regions: list[Any], remote_regions: list[Any]
) -> object:
    """The connector compares no lengths for MLA. This is all that a stock decode rank shows of its blocks."""
    answer = answering.get(None)
    if answer and state_of(answer.worker, RankCache).has_whole_pages:
        pairs = zip(local_regions, remote_regions, strict=False)
        if any(theirs.kv_block_len >= 2 * ours.kv_block_len for ours, theirs in pairs):
            answer.refuse_layout("into larger blocks; use the same --block-size and attention backend")
    return inner(local_regions=local_regions, remote_regions=remote_regions)


def align_shared_layers(inner: Inner[object], local_regions: list[Any], remote_regions: list[Any]) -> object:
    if _asking_stages() > 1:
        wanted = {region.layer_name for region in remote_regions}
        local_regions = [region for region in local_regions if region.layer_name in wanted]
    return inner(local_regions, remote_regions)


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
        "its MooncakeConnector takes only equal TP, and no PP": ~defines(f"{releases.MODULE}:_get_tp_ratio")
        & release(VLLM, ">=0.18,<0.19")
    },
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
