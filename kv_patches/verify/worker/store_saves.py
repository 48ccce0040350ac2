import importlib.util

from kv_patches.connectors.mooncake_store.engine import STORE
from kv_patches.scheduler.releases import CONNECTORS
from kv_patches.verify import Fault, NotApplicable


def reproduce() -> str:
    if not (importlib.util.find_spec(f"{CONNECTORS}.mooncake") and importlib.util.find_spec(STORE)):
        raise NotApplicable("this build lacks the MooncakeStoreConnector that had the fault")
    from kv_patches.verify.harness.engine import Setup
    from kv_patches.verify.harness.store import Stall, store_server

    with store_server(Setup(pool=4, async_scheduling=False)) as server:
        first, second = server.add(range(10, 13), 12), server.add(range(20, 28), 4)
        stall = server.client.before_put = Stall()
        server.step()
        stall.reached.wait(10)
        server.overtake(stall, until=first.is_finished)
        drained = server.drain()
        if not second.num_preemptions:
            raise RuntimeError("the request that is being saved was not preempted")
        if wrong := server.wrong_keys():
            raise Fault(f"a request was preempted during its save, and {len(wrong)} keys got another's KV")
        if not drained:
            raise Fault("a request was preempted during its save, and its blocks were never freed")
    return "a request was preempted during its save, and every key in the store has its own KV"
