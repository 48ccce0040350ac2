"""With no DCP on either side, vllm-ascend's Mooncake connector still gets some transfers wrong.

Cause: its plain path leaves GQA heads untransposed under prefill PP, frees a hybrid model's prefill
rank after its first reader, crashes on a whole-prompt hit or on malformed `kv_transfer_params`, and
does not merge the descending block ids that the engine hands out.

Rule: the planner of `dcp.block-mapping` plans these transfers too. They are most deployments'
only kind, so this is a patch of its own, which can be turned off alone.
"""

from kv_patches.connectors.ascend_mooncake import releases
from kv_patches.runtime import ASCEND, Patch, Side
from kv_patches.transfer import load_failures

PATCH = Patch(
    name="dcp.tp-mapping",
    symptom="Without DCP, prefill PP, a hybrid model or bad kv_transfer_params give wrong tokens or a crash",
    upstream=("https://github.com/vllm-project/vllm-ascend/pull/16492",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    unsupported=releases.UNSUPPORTED,
    needs=load_failures.NEEDS,
    connector="MooncakeConnectorV1",
    messages=("Got invalid KVTransferParams. params=", "assert num_external_tokens == 0"),
    cause="The request's kv_transfer_params name no blocks or no server, and the connector expects a load",
    side=Side.DECODE,
)
