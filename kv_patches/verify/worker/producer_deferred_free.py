from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.simulation import simulate_after
from kv_patches.verify.worker.deferred_free import JOBS


class AnyRolePeer(peer.PeerConnector):
    """As a `kv_producer` it loads too, as Mooncake's store and LMCache do."""


STORE = {"kv_connector": "AnyRolePeer", "kv_connector_module_path": __name__, "kv_role": "kv_producer"}


def reproduce() -> str:
    simulate_after("an abort in mid-step", Setup(pool=3, transfer=STORE), *JOBS)
    return "a producer's load got an aborted request's blocks only after the step that wrote to them"
