"""The model runner and each DCP metadata builder get a step with one token of a prompt."""

from kv_patches.verify import Fault
from kv_patches.verify.harness.dcp.builders import BUILDERS, LAST_TOKEN, WHOLE_PROMPT, count_decodes


def reproduce() -> str:
    if wrong := ", ".join(name for name in BUILDERS if count_decodes(name, [LAST_TOKEN]).builder != 1):
        raise Fault(f"a recomputed last token is a prefill to these DCP builders: {wrong}")
    counts = {name: count_decodes(name, [WHOLE_PROMPT]) for name in BUILDERS}
    if wrong := ", ".join(name for name, each in counts.items() if each.runner not in (None, each.builder)):
        raise Fault(f"a one-token prompt is a prefill to the runner, and a decode to these builders: {wrong}")
    return f"the runner splits a step as these DCP builders do: {', '.join(BUILDERS)}"
