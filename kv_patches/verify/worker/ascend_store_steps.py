from kv_patches.verify.harness.stores import cases
from kv_patches.verify.harness.stores.ascend import AscendStoreSimulation


def reproduce() -> str:
    cases.reset_while_running(AscendStoreSimulation)
    cases.prompt_logprobs_of_a_stored_prompt(AscendStoreSimulation)
    return "a request resumed right after a cache reset, and a stored prompt got its logprobs"
