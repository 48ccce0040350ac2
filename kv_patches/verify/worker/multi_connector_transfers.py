from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Save, Transfers
from kv_patches.verify.harness.simulation import simulate_after


def reproduce() -> str:
    setup = Setup(tp=2, block_size=16, transfer=peer.transfer(children=2))
    busy = job("b", 4, 12)  # An idle 0.18 asks for no reports.
    saves = Transfers(saves=(Save(child=0, ticks=(0,), eager=True), Save(child=1, ticks=(4,))))
    simulate_after(
        "one child saved in the step that was already in flight", setup, job("a", 40, 1, saves), busy
    )
    loads = Transfers(Load(32, child=0, ticks=(6,)), empty_pull=1)
    simulate_after("a child with nothing to load reported a load", setup, job("a", 40, 2, loads))
    return (
        "a request kept its blocks until both children had saved it, and waited for the child that loaded it"
    )
