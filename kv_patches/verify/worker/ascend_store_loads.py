from kv_patches.verify.harness.stores import cases
from kv_patches.verify.harness.stores.ascend import AscendStoreSimulation


def reproduce() -> str:
    cases.abort_during_a_load(AscendStoreSimulation)
    return "a client left during its load, and its blocks were freed when the load ended"
