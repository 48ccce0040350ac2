from kv_patches.dcp.layout import Layout
from kv_patches.verify import Fault
from kv_patches.verify.harness.dcp.caches import Model
from kv_patches.verify.harness.dcp.deployment import Params, deploy


def reproduce() -> str:
    side = Layout(block_size=8)
    with deploy(Model(), side, side) as deployment:
        first: Params = {}
        if faults := deployment.transfer(17, order="ascending", edit_params=first.update).faults:
            raise Fault(f"a healthy transfer: {faults[0]}")
        # The prefill server has computed another prompt by then.
        again = deployment.transfer(17, order="descending", edit_params=lambda params: params.update(first))
    if again.problems or not again.refused:
        raise Fault("a decode leg was sent a second time, and read blocks that had been freed, with no error")
    return "a decode leg that was sent a second time ended as a load error"
