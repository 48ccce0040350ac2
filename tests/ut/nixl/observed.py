"""Puts a NIXL pair through some events under this process's KV_PATCHES, and prints what it saw as JSON."""

import json
import logging
import logging.handlers
from dataclasses import replace

from kv_patches.verify.harness import host

host.prepare()

from prometheus_client import REGISTRY  # noqa: E402

from kv_patches.runtime import activation, logger  # noqa: E402
from kv_patches.verify.harness.jobs import job  # noqa: E402
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE, SETUP, Fleet  # noqa: E402

MARK = "observed: "


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"kv_patches_{name}", labels)


def starved_prefill(fleet):
    prefill = fleet.start("kv_producer", replace(SETUP, pool=2, async_scheduling=True, prefix_caching=False))
    empty = []
    for turn in range(2):
        callers = (
            prefill.send(job(f"grows{turn}", 4, 2)),
            prefill.send(job(f"leg{turn}", 4, 1), dict(REMOTE_DECODE)),
        )
        fleet.run(lambda callers=callers: all(each.done for each in callers))
        # With the fix, the first leg keeps its block, and the second may find no room.
        if callers[1].done and not any((callers[1].hand_off or {}).get("remote_block_ids") or ()):
            empty.append(callers[1].job.id)
    return {"without_blocks": empty, "counted": metric("freed_hand_offs_total")}


def frozen_prefill(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    fleet.through(prefill, decode, job("first", 6, 2))
    work = job("slow", 10, 2)
    hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
    seen = {"save": [metric("held_blocks", kind="save"), prefill.taken_blocks]}
    with prefill.frozen():
        caller = decode.send(work, hand_off)
        fleet.wait(20)
        seen["load"] = [metric("held_blocks", kind="load"), decode.taken_blocks]
        decode.abort(caller)
        fleet.ask(decode, job("other", 4, 2))
        seen["aborted load"] = [metric("held_blocks", kind="load"), decode.taken_blocks]
        fleet.wait(40)
        fleet.ask(decode, job("later", 4, 2))
    fleet.wait(2)
    for node in (prefill, decode):
        fleet.ask(node, job("last", 4, 2))
    return seen | {"afterwards": [metric("held_requests", kind=kind) for kind in ("load", "save")]}


def damaged_load(fleet):
    extra = {"kv_checksum": "report"}
    prefill, decode = (fleet.start(role, extra=extra) for role in ("kv_producer", "kv_consumer"))
    is_right = fleet.through(prefill, decode, job("sound", 10, 4)).is_right
    work = job("damaged", 10, 4)
    hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
    [layer] = prefill.server.executor.stages[0].model.stack
    layer.cache[1:, -1, 1] += 1
    caller = fleet.ask(decode, work, hand_off)
    return {
        "sound": is_right,
        "damaged is answered": caller.done and not caller.failed and bool(caller.complaint()),
        "checked and corrupt": [metric("checked_loads_total"), metric("corrupt_loads_total")],
    }


def strict_checksums(fleet):
    refusals = {}
    for mode in ("enforce", "require"):
        try:
            fleet.start("kv_consumer", extra={"kv_checksum": mode})
        except ValueError as error:
            refusals[mode] = str(error)
    return refusals


if __name__ == "__main__":
    logger.addHandler(log := logging.handlers.BufferingHandler(10**6))
    logger.setLevel(logging.INFO)
    seen = {}
    for events in (frozen_prefill, starved_prefill, damaged_load, strict_checksums):
        with Fleet(real_library=False) as each:
            seen[events.__name__] = events(each)
    seen["log"] = [record.getMessage() for record in log.buffer]
    seen["running"] = [name for name, each in activation._assessments.items() if each.hooks]
    print(MARK + json.dumps(seen))
