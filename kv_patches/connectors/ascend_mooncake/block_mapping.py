"""With DCP on either side, vllm-ascend's Mooncake connector transfers wrong KV, or crashes.

Cause: it maps blocks and ports in several paths, each written for some layouts. The others get
an assertion, blocks in the wrong place, missing layers or state, or a prefill rank freed too early.

Rule: the decode side plans each transfer from where the data lives (see `layout`). A request that
cannot be served ends as a load error, and its prefill server is released.
"""

from kv_patches.connectors.ascend_mooncake import releases
from kv_patches.runtime import ASCEND, Cure, Patch, Side
from kv_patches.transfer import load_failures

PATCH = Patch(
    name="dcp.block-mapping",
    symptom="With DCP on the prefill or decode side, the decode server crashes or returns wrong tokens",
    upstream=(
        Cure("https://github.com/vllm-project/vllm-ascend/pull/16492"),
        "https://github.com/vllm-project/vllm-ascend/pull/16844",
    ),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    unsupported=releases.UNSUPPORTED,
    needs=load_failures.NEEDS,
    connector="MooncakeConnectorV1",
    messages=(
        "AssertionError: SFA replicate-K expects remote cp size",
        "AssertionError: D node DCP not support P node block_size",
        "AssertionError: Decode-only DCP requires equal P/D block sizes.",
        "NotImplementedError: Decode-only DCP does not support cache type",
        "assert (meta.remote_pcp_size * meta.remote_dcp_size) % (self.pcp_size * self.dcp_size) == 0",
    ),
    cause="The connector has no right mapping of blocks and ports for the two servers' DCP layouts",
    side=Side.DECODE,
)
