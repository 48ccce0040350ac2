from kv_patches.verify import Fault
from kv_patches.verify.harness.ascend_store import AscendStoreServer, scripted_store, store


def reproduce() -> str:
    with scripted_store():
        server = AscendStoreServer(store("kv_both", load_async=True), busy=False)
        server.load()
        server.abort("a")
        server.step()
        server.end_load()
        if not server.is_drained():
            raise Fault("a client left during its load, and its blocks were never freed")
    return "a client left during its load, and its blocks were freed when the load ended"
