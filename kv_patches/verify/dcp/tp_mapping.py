"""Real bytes go through the connector without DCP, and so does a request with no block ids."""

from kv_patches.dcp.layout import Layout
from kv_patches.verify import Fault
from kv_patches.verify.harness.dcp.caches import Model
from kv_patches.verify.harness.dcp.deployment import deploy, require_right


def reproduce() -> str:
    single = Layout(block_size=8)
    require_right((Model(heads=2), single._replace(tp=2, pp=2), single))
    with deploy(Model(), single, single) as deployment:
        audit = deployment.transfer(17, edit_params=lambda params: params.pop("remote_block_ids"))
    if audit.problems or audit.held or not audit.refused:
        problem = next(iter(audit.problems), "the request is not refused, or the prefill side keeps it")
        raise Fault(f"kv_transfer_params without remote_block_ids: {problem}")
    return "heads arrive in order under prefill PP, and bad kv_transfer_params fail only their request"
