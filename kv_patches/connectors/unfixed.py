"""Faults that are known, leave a line in the log, and have no patch. `kv-patches explain` names them."""

from kv_patches.runtime import ASCEND, Unfixed

_NIXL: tuple[Unfixed, ...] = ()


_MOONCAKE = (
    Unfixed(
        "With Mooncake, a prefill server's pool fills with hand-offs that nobody pulls",
        cause="The decode leg of a request never came, so its blocks were held until the timeout",
        advice="Give a prefill server a fixed engine_id, and lower VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
        messages=("timed out after ... seconds without being sent",),
        connector="MooncakeConnector",
    ),
    Unfixed(
        "With Mooncake, servers with unequal TP (0.18) or with PP (up to 0.23) transfer nothing",
        cause="The connector of that release has no way to do it",
        advice="Use the same TP on both sides, and no PP",
        messages=(
            "Mooncake: Heterogeneous TP is not supported yet",
            "Mooncake Transfer Engine does not support pipeline parallelism yet",
        ),
        connector="MooncakeConnector",
    ),
    Unfixed(
        "With Mooncake, each load fails between servers with unlike DCP, or a hybrid model's unequal TP",
        cause="The prefill server refuses a layout for which the connector would send wrong KV",
        advice="Give both servers the setting that the message names",
        messages=("kv-patches: MooncakeConnector cannot transfer KV",),
        connector="MooncakeConnector",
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


_CACHES: tuple[Unfixed, ...] = ()


_STORES: tuple[Unfixed, ...] = ()


_ASCEND: tuple[Unfixed, ...] = ()


_OMNI: tuple[Unfixed, ...] = ()


UNFIXED = (*_NIXL, *_MOONCAKE, *_CACHES, *_STORES, *_ASCEND, *_OMNI)
