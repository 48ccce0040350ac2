from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import simulate


def reproduce() -> str:
    setup = Setup(recurrent=True, prefix_caching=True, async_scheduling=False, transfer=peer.transfer())
    # The first leaves a state after 16 tokens alone, and attention blocks for all of them.
    simulate(
        setup,
        job("long", 0, 1, prompt=tuple(range(18))),
        job("short", 0, 3, prompt=tuple(range(10)), arrives=3),
    )
    # The second turn starts within a block, and goes past its end.
    simulate(
        setup,
        job("session", 0, 1, prompt=tuple(range(6)), later_chunks=(tuple(range(6, 15)),)),
        job("again", 0, 3, prompt=tuple(range(9)), arrives=12),
    )
    return "requests whose prefix was cached without its recurrent state computed that prefix again"
