from kv_patches.verify.harness.stores import cases
from kv_patches.verify.harness.stores.mooncake import MooncakeStoreSimulation


def reproduce() -> str:
    cases.preemption_during_a_save(MooncakeStoreSimulation)
    return "a request was preempted during its save, and every key in the store has its own KV"
