from kv_patches.verify.harness.stores import cases
from kv_patches.verify.harness.stores.ascend import AscendStoreSimulation


def reproduce() -> str:
    cases.failed_load(AscendStoreSimulation)
    cases.failed_load_of_another_connector(AscendStoreSimulation)
    cases.frozen_store(AscendStoreSimulation)
    return "loads failed and the store froze, and every answer and every stored block was right"
