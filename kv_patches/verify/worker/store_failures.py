from kv_patches.verify.harness.stores import cases
from kv_patches.verify.harness.stores.mooncake import MooncakeStoreSimulation


def reproduce() -> str:
    cases.failed_load(MooncakeStoreSimulation)
    cases.failed_load_of_another_connector(MooncakeStoreSimulation)
    cases.frozen_store(MooncakeStoreSimulation)
    return "loads failed and the store froze, and every answer and every stored block was right"
