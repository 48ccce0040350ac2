"""What the rules may do to a connector that no release does to it, because the tests have shown it safe.

A connector is named by the start of its own "module:Class", so one that derives from it is not included.
With a connector that is not named, a rule takes stock's path, or else fails the request.
"""

from kv_patches.engine.addresses import ASCEND_CONNECTORS, CONNECTORS
from kv_patches.engine.children import leaf_connectors
from kv_patches.engine.protocols import Scheduler

DECLINED = {
    f"{CONNECTORS}.nixl",
    f"{CONNECTORS}.mooncake",
    f"{CONNECTORS}.offloading_connector:",
    f"{CONNECTORS}.simple_cpu_offload_connector:",
    f"{CONNECTORS}.lmcache_mp_connector:",
    f"{CONNECTORS}.moriio.",
    f"{CONNECTORS}.decode_bench_connector:",
    f"{CONNECTORS}.prefill_bench_connector:",
    f"{CONNECTORS}.example_connector:",
    f"{ASCEND_CONNECTORS}.kv_p2p.mooncake",
    f"{ASCEND_CONNECTORS}.kv_p2p.sfa_pd_rd2h.",
    "vllm_ascend.models.minimax_m3.fp8_wire_connector:",  # MooncakeConnectorV2
    f"{ASCEND_CONNECTORS}.kv_pool.ascend_store.",
    f"{ASCEND_CONNECTORS}.kv_pool.simple_cpu_offload.",
    f"{ASCEND_CONNECTORS}.kv_pool.kv_offload.native.",
    f"{ASCEND_CONNECTORS}.kv_pool.kv_offload.simple.",
}
"""They record no offer until the scheduler gives them its tokens to load, so one can be declined."""

RESTARTED = {
    f"{CONNECTORS}.lmcache_connector:",
    f"{CONNECTORS}.hf3fs.",
    f"{CONNECTORS}.umbp.",
    f"{ASCEND_CONNECTORS}.kv_pool.recompute_cpu_offload.",
    f"{ASCEND_CONNECTORS}.kv_pool.kv_offload.preempt_offload.",
    f"{ASCEND_CONNECTORS}.kv_pool.ucm_connector",
    "lmcache.integration.vllm.",
    "lmcache.inprocess.integration.vllm.",
}
"""Their requests can start again, as those of the connectors above can. Whatever they then offer is taken."""

ONLY_HAND_OFF = {
    f"{CONNECTORS}.mooncake.mooncake_connector:",
    f"{CONNECTORS}.moriio.",
    f"{CONNECTORS}.p2p.",
    f"{ASCEND_CONNECTORS}.kv_p2p.",
    "vllm_ascend.models.minimax_m3.fp8_wire_connector:",
}
"""As a `kv_producer` they do not load, so their server frees blocks at once. NIXL loads in any role."""

PREEMPTED_ON_A_PRODUCER = {
    f"{ASCEND_CONNECTORS}.kv_p2p.mooncake_connector:",
    f"{ASCEND_CONNECTORS}.kv_p2p.mooncake_hybrid_connector:",
    f"{ASCEND_CONNECTORS}.kv_pool.ascend_store.ascend_store_connector:",
}
"""With these, a prefill server of vllm-ascend 0.23 may preempt, although the vendor has turned that off."""


def is_among(connector: object, proved: set[str]) -> bool:
    kind = type(connector)
    return f"{kind.__module__}:{kind.__name__}".startswith(tuple(proved))


def may_decline_all(scheduler: Scheduler) -> bool:
    return all(is_among(leaf, DECLINED) for leaf in leaf_connectors(scheduler.connector))


def may_start_again(scheduler: Scheduler) -> bool:
    """Whether a rule may take a request's blocks where the engine would leave them.

    An embedding request always starts again, since its error would stop the API server.
    """
    leaves = leaf_connectors(scheduler.connector)
    is_pooling = scheduler.vllm_config.model_config.runner_type == "pooling"
    return is_pooling or all(is_among(leaf, DECLINED | RESTARTED) for leaf in leaves)
