"""Faults that are known, leave a line in the log, and have no patch. `kv-patches explain` names them."""

from kv_patches.runtime import ASCEND, Unfixed

_NIXL = (
    Unfixed(
        "With NIXL, a prefill server's pool fills with hand-offs that nobody reads",
        cause="The decode leg of a request came late or never, so its blocks were held for the whole lease",
        advice="Look for a router that queues or drops requests between the legs, and set kv_lease_duration",
        messages=("Releasing expired KV blocks for request",),
        connector="NixlConnector",
    ),
    Unfixed(
        "With NIXL, servers with unequal block sizes transfer nothing",
        cause="The connector of that release cannot pair their blocks for this model or these TP sizes",
        advice="Use the same --block-size on both sides",
        messages=(
            "HMA does not support different remote block size yet",
            "Different local/remote block sizes are not supported when P TP > D TP",
            "Prefix caching with heterogeneous physical_blocks_per_logical is not supported",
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
)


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
