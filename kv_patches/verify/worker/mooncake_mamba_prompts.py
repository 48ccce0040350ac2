from kv_patches.verify import Fault, NotApplicable
from kv_patches.verify.harness.mooncake import ranks
from kv_patches.verify.harness.mooncake.fleet import LegResult, MooncakeFleet, prompt

if not ranks.TAKES_STATE:
    raise NotApplicable("this release's MooncakeConnector does not take hybrid models")


def reproduce() -> str:
    """The cache has attention layers alone, since the fault needs only the connector's cut and a hit."""
    with MooncakeFleet() as fleet:
        prefill, *replicas = (fleet.start(role) for role in ("kv_producer", "kv_consumer", "kv_consumer"))
        for server in (prefill, *replicas):
            ranks.mooncake_in(server.scheduler.connector).connector_scheduler._has_mamba = True
        for name, decode in zip(("first", "second"), replicas, strict=True):
            prefill.prefill(name, prompt(1, length=9))
            try:
                result = fleet.result(decode.decode(name, prompt(1, length=9), prefill))
                fleet.check_drained()
            except AssertionError:
                raise Fault(
                    "a prompt came a second time, and the prefill engine died at an assertion"
                ) from None
            if result is not LegResult.RIGHT:
                raise Fault(f"the {name} request {result.value}")
    return "a prompt of two blocks and one token was handed off twice"
