from kv_patches.verify.harness.stores import cases
from kv_patches.verify.harness.stores.mooncake import MooncakeStoreSimulation


def reproduce() -> str:
    cases.reset_while_running(MooncakeStoreSimulation)
    cases.prompt_logprobs_of_a_stored_prompt(MooncakeStoreSimulation)
    return "a request resumed right after a cache reset, and a stored prompt got its logprobs"
