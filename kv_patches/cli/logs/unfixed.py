"""Faults that are known, leave a line in the log, and have no patch. `kv-patches explain` names them."""

from kv_patches.cli.logs.diagnosis import Unfixed
from kv_patches.runtime import ASCEND, Message

_NIXL = (
    Unfixed(
        "With NIXL, a prefill server's pool fills with hand-offs that nobody reads",
        cause="No decode server read the KV within the lease: it could not reach this server, or its leg of "
        "the request came late or never",
        advice="If no hand-off is ever read, set VLLM_NIXL_SIDE_CHANNEL_HOST here to an address that decode "
        "servers reach (the default is localhost), and read their logs. If only some expire, look for a "
        "router that queues or drops requests between the legs, and set kv_lease_duration",
        depth=None,
        messages=("Releasing expired KV blocks for request",),
        connector="NixlConnector",
    ),
    Unfixed(
        "With NIXL, servers with unequal block sizes transfer nothing",
        cause="The connector of that release cannot pair their blocks for this model or these TP sizes",
        advice="Use the same --block-size on both sides. A hybrid model can have two from vLLM 0.27",
        messages=(
            "HMA does not support different remote block size yet",
            "Different local/remote block sizes are not supported when P TP > D TP",
            "Prefix caching with heterogeneous physical_blocks_per_logical is not supported",
        ),
        connector="NixlConnector",
    ),
    Unfixed(
        "With NIXL, servers with unequal TP transfer nothing",
        cause="That release cannot split a Mamba state, or KV heads that several ranks share",
        advice="Use the same TP on both sides, or vLLM 0.20 for a Mamba model and 0.24 for shared heads",
        releases="<0.24",
        messages=(
            "Mamba does not support heterogeneous TP yet",
            "Remote P worker KV layer cache must be of shape",
        ),
        connector="NixlConnector",
    ),
    Unfixed(
        "With NIXL, a model with MLA layers beside other attention does not start or transfers nothing",
        cause="The connector of that release takes all layers to have pages of one size",
        advice="Use vLLM 0.24 or later",
        releases="<0.24",
        messages=(
            "All kv cache tensors must have the same size",
            "All remote layers must have the same block size",
        ),
        connector="NixlConnector",
    ),
    Unfixed(
        "With NIXL under MultiConnector, the server does not start",
        cause="MultiConnector gives every child the handshake of the first child that has one",
        advice="List NixlConnector first, and no other connector that needs a handshake",
        messages=("NixlConnectorScheduler expects NixlHandshakePayload for handshake metadata",),
        connector="NixlConnector",
    ),
    Unfixed(
        "With NIXL over RDMA, a decode server crashes after a prefill server has restarted",
        cause="NIXL unpacks the new peer's keys on an endpoint that UCX is closing (nixl#1986, vllm#49238)",
        advice="Use NIXL 1.5 or later. The fix, nixl#1987, is in neither 1.3.2 nor 1.4.0, and vLLM 0.26.0 "
        "pins 1.3.1. Until then, restart the decode servers with a prefill server",
        messages=("ucp_ep_rkey_unpack", "rkey::unpackUcpRkey"),
    ),
)


_MOONCAKE = (
    Unfixed(
        "With Mooncake, a prefill server's pool fills with hand-offs that nobody pulls",
        cause="The decode leg of a request never came, so its blocks were held until the timeout",
        advice="Give a prefill server a fixed engine_id, and lower VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
        depth=None,
        messages=("timed out after ... seconds without being sent",),
        connector="MooncakeConnector",
    ),
    Unfixed(
        "With Mooncake, servers with unequal TP (0.18) or with PP (up to 0.23) transfer nothing",
        cause="The connector of that release has no way to do it",
        advice="Use the same TP on both sides and no PP, or vLLM 0.19 for unequal TP and 0.24 for PP",
        releases="<0.24",
        messages=(
            "Mooncake: Heterogeneous TP is not supported yet",
            "Mooncake Transfer Engine does not support pipeline parallelism yet",
        ),
        connector="MooncakeConnector",
    ),
    Unfixed(
        "With Mooncake before vLLM 0.25, a model with Mamba layers does not start, or transfers nothing",
        cause="The connector of that release does not know Mamba states",
        advice="Use vLLM 0.25 or later",
        releases="<0.25",
        messages=(
            Message("object has no attribute 'data_ptr'", within="register_kv_caches"),
            "is not for a model with Mamba layers before vLLM 0.25",
        ),
        connector="MooncakeConnector",
    ),
    Unfixed(
        "With Mooncake before vLLM 0.20, a server whose attention kernel splits blocks does not start",
        cause="The connector of that release takes only blocks of the kernel's own size",
        advice="Use a --block-size that the attention backend takes whole, or vLLM 0.20 or later",
        releases="<0.20",
        messages=("assert self.block_size == kernel_block_size",),
        connector="MooncakeConnector",
    ),
    Unfixed(
        "With Mooncake on vLLM 0.18, a model whose layers have caches of unequal size does not start",
        cause="The connector of that release has one block length for all layers",
        advice="Use vLLM 0.19 or later",
        releases="<0.19",
        messages=(Message("All kv cache tensors must have the same size", within="mooncake_connector"),),
        connector="MooncakeConnector",
    ),
    Unfixed(
        "With Mooncake, each load fails between servers with unlike DCP, blocks or pages",
        cause="The prefill server refuses a layout for which the connector would send wrong KV",
        advice="Give both servers the setting that the message names",
        messages=("kv-patches: MooncakeConnector cannot transfer KV",),
        connector="MooncakeConnector",
    ),
    Unfixed(
        "With vllm-ascend's layerwise Mooncake, a decode server's pool fills with loads that never came",
        cause="The decode server does not know who may still write those blocks, so it keeps them",
        advice="Mend the proxy or the prefill server, and restart the decode server if its pool fills",
        messages=("Access metaserver fail",),
        connector="MooncakeLayerwiseConnector",
        engine=ASCEND,
    ),
    Unfixed(
        "With vllm-ascend 0.26's Mooncake, a hybrid model's loads fail between unequal TP",
        cause="The connector splits Mamba state only if its convolution state has the length first",
        advice="Use the same TP on both sides",
        messages=("Mamba unequal-TP transfer only supports SD conv state layout",),
        connector="MooncakeConnectorV1",
        engine=ASCEND,
    ),
)


_CACHES: tuple[Unfixed, ...] = (
    Unfixed(
        symptom="On vLLM 0.20.0 and 0.20.1, a full pool kills a server whose model has a sliding window",
        cause="The scheduler counts too few blocks for a request that has outgrown its window",
        advice="Use vLLM 0.20.2",
        releases=">=0.20,<0.20.2",
        messages=("ValueError: Cannot get ... free blocks from the pool",),
    ),
    Unfixed(
        symptom="LMCacheConnectorV1 with use_native dies at its first step",
        cause="The connector asks vLLM's own LMCache adapter for KV events, which that adapter does not have",
        advice="Leave use_native out, so that the lmcache package's adapter runs",
        messages=("'LMCacheConnectorV1Impl' object has no attribute 'get_kv_events'",),
        connector="LMCacheConnectorV1",
    ),
    Unfixed(
        symptom="A reset of the connector's cache fails with SimpleCPUOffloadConnector",
        cause="This release's connector cannot empty its cache",
        advice="Restart the server after its weights change",
        messages=("SimpleCPUOffloadConnector does not support reset_cache()",),
        connector="SimpleCPUOffloadConnector",
    ),
)


_STORES = (
    Unfixed(
        "With MooncakeStoreConnector, the engine dies at the first step",
        cause="The connector can only load asynchronously",
        advice="Leave load_async out of its kv_connector_extra_config",
        messages=("load_async must be True for better performance",),
        connector="MooncakeStoreConnector",
    ),
    Unfixed(
        "With MooncakeStoreConnector on the V1 runner, a request with prompt embeddings kills the engine",
        cause="The connector takes every prompt to have token ids",
        advice="Do not use --enable-prompt-embeds with the store",
        messages=(Message("assert request.prompt_token_ids is not None", within="_new_req_prefill_tokens"),),
        connector="MooncakeStoreConnector",
    ),
    Unfixed(
        "With MooncakeStoreConnector, a Mamba model with more TP ranks than KV heads has no hit in the store",
        cause="Up to vLLM 0.26, ranks that share a KV head store their different states under one key",
        advice="Use no more TP ranks than KV heads, or vLLM 0.27 or later with an empty store",
        messages=("kv-patches: nothing is loaded from the store",),
        connector="MooncakeStoreConnector",
    ),
    Unfixed(
        "With AscendStoreConnector, a failed load gives wrong tokens",
        cause="Before vllm-ascend 0.21, this backend keeps the result of a get to itself",
        advice="Use the Mooncake or MemCache backend, without lazy initialization",
        messages=("kv-patches: ... does not say when a load fails",),
        connector="AscendStoreConnector",
        engine=ASCEND,
    ),
)


_OTHERS = (
    Unfixed(
        "With MoRIIO in read mode, a decode server loads only what DP rank 0 has prefilled",
        cause="Up to vLLM 0.26 the connector reads DP rank 0, which has other KV there or too few blocks",
        advice="Use vLLM 0.27 or later, or a prefill server without DP",
        messages=("MoRIIO reads only DP rank 0",),
        connector="MoRIIOConnector",
    ),
    Unfixed(
        "With two children of one class under MultiConnector, the server does not start",
        cause="That release registers each child's metrics under the same names",
        advice="Use one child of each class, or vLLM 0.20 or later",
        releases="<0.20",
        messages=(Message("Duplicated timeseries in CollectorRegistry", within="build_prom_metrics"),),
        connector="MultiConnector",
    ),
    Unfixed(
        "With MultiConnector and a model with several cache groups, the server does not start",
        cause="Before vLLM 0.21 the parent takes one cache group, and later only what all its children take",
        advice="Set --disable-hybrid-kv-cache-manager, or use vLLM 0.21 with children that take groups",
        messages=("Connector MultiConnector does not support HMA",),
        connector="MultiConnector",
    ),
    Unfixed(
        "With an engine_id for one of MultiConnector's children, the server does not start",
        cause="Before vLLM 0.36 the parent passes that argument twice",
        advice="Set engine_id on the MultiConnector itself, or use vLLM 0.36",
        releases="<0.36",
        messages=("got multiple values for keyword argument 'engine_id'",),
        connector="MultiConnector",
    ),
)


UNFIXED = (*_NIXL, *_MOONCAKE, *_CACHES, *_STORES, *_OTHERS)
