"""Each DCP metadata builder gets a request that has one prompt token left."""

from kv_patches.verify import Fault
from kv_patches.verify.harness.dcp.builders import BUILDERS, count_decodes


def reproduce() -> str:
    if wrong := [name for name in BUILDERS if count_decodes(name, [1]) != 1]:
        raise Fault(f"a recomputed last token is a prefill to these DCP builders: {', '.join(wrong)}")
    return f"a recomputed last token is a decode to these DCP builders: {', '.join(BUILDERS)}"
