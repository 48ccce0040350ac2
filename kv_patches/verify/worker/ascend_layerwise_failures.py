from kv_patches.verify import Fault
from kv_patches.verify.harness.handoff.layerwise import fleet


def reproduce() -> str:
    with fleet() as servers:
        prefill = servers.start("kv_producer")
        decode = servers.start("kv_consumer", kv_load_failure_policy="recompute")
        for name, prompt in ("healthy", range(10)), ("broken", range(20, 30)):
            prefill.add(name, prompt, decode.ask(name, prompt))
            prefill.run()
            if (ending := decode.run().get(name)) != "right":
                outcome = "never ended" if ending is None else f"ended as {ending}"
                raise Fault(f"a request whose transfer was {name} {outcome}")
            servers.wire.is_broken = lambda server: True
        if not decode.is_idle:
            raise Fault("a failed load kept its blocks")
    return "a request whose layerwise write failed was computed on the decode server, and freed its blocks"
