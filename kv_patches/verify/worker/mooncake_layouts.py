from kv_patches.verify import Fault, NotApplicable
from kv_patches.verify.harness.mooncake import ranks
from kv_patches.verify.harness.mooncake.fleet import LegResult, MooncakeFleet
from kv_patches.verify.harness.mooncake.ranks import CacheShape

if not ranks.TAKES_UNEQUAL_TP:
    raise NotApplicable("this release's MooncakeConnector takes only equal TP, and no PP")


def transfer(shape: CacheShape, prefill: dict[str, int], decode: dict[str, int]) -> LegResult:
    with MooncakeFleet(shape) as fleet:
        return fleet.through(fleet.start("kv_producer", **prefill), fleet.start("kv_consumer", **decode), 1)


def reproduce() -> str:
    cases = {
        "2 KV heads from TP4 to TP1": ({"tp": 4}, {}),
        "2 KV heads from TP1 to TP4": ({}, {"tp": 4}),
        **({"PP4 to PP2": ({"pp": 4}, {"pp": 2})} if ranks.TAKES_PP else {}),
    }
    for name, sides in cases.items():
        if (result := transfer(CacheShape(heads=2), *sides)) is not LegResult.RIGHT:
            raise Fault(f"{name}: the request {result.value}")
    if not ranks.TAKES_STATE:
        return f"served {', '.join(cases)}"
    if transfer(CacheShape(is_state=True), {"tp": 2}, {}) is LegResult.WRONG:
        raise Fault("Mamba state from TP2 to TP1: the request is answered from states that are mixed up")
    return f"served {', '.join(cases)}, and refused Mamba state from TP2 to TP1"
