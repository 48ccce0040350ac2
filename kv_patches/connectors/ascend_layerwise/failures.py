"""Has a `MooncakeLayerwiseConnector` transfer bring the right KV, or end as a failed load.

Symptom: after a write has failed, the request gets wrong tokens (before 0.26), or hangs and keeps its blocks.
After a decode server has restarted under the same engine id, every write to it fails. After a preemption
on the prefill server, other blocks are sent than those that hold the prompt.

Cause: the prefill rank does not always report a failure. The decode rank never finishes a load that has
failed, and waits for ever for one that does not come. The prefill rank keeps its first handshake.
The prefill scheduler's half loses track of a request that resumes.

Rules: `writes.py` and `preemptions.py` have the prefill side's, and `loads.py` the decode side's.
`decode_legs.py`, `heartbeats.py` and `grants.py` concern both. `push.py` has those of the push connector.
"""

from kv_patches.runtime import ASCEND, Patch, Side
from kv_patches.transfer import load_failures

PATCH = Patch(
    name="worker.ascend-layerwise-failures",
    symptom="With vllm-ascend's layerwise Mooncake, a failed write or a preemption gives wrong KV or a hang",
    upstream=(),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    needs=load_failures.NEEDS,
    connector="MooncakeLayerwiseConnector",
    other_connectors=("MooncakePullConnector",),
    messages=("Got FAILED_SENDING_MSG", "Mooncake transfer failed for send requests"),
    cause="A write to the decode server failed, and its load never ends or is taken for complete",
    side=Side.BOTH,
)
