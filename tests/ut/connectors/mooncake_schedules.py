"""Seeded traffic between one prefill and two decode servers, while routers, clients and networks misbehave.

As a program it prints what each seed gives on stock.
"""

import functools
import json
import logging
import random
import sys

MARK = "outcomes: "
STORIES = (
    *["healthy"] * 4,
    "decode only",
    "decode only, and its client leaves",
    "prefill only",
    "prefill is aborted",
    "decode is aborted",
    "decode is sent twice",
    "prefill is sent twice",
    "decode comes after the timeout",
    "both legs come again, the prefill leg late",
)
STALL_S = 100
MISHAPS = (
    "none",
    "a write stalls past its timeout",
    "the prefill server restarts",
    "a connection is forgotten",
    "a write lands after its error",
    "a server is paused",
    "a write stalls briefly",
    "the prefill server restarts while its writes are stalled",
)
HARMLESS = ("none", "a server is paused", "a write stalls briefly")
"""These are no reason for a request to fail."""


def mishap_events(mishap, draw, fleet, producers, decoders):
    """What happens at which step. Step 49 is long after the traffic."""
    first, at = producers[0], draw.randrange(5, 25)
    stall, paused = first.transport.stall, draw.choice((first, *decoders))
    how = draw.choice(({}, {"vanishes": True}, {"has_sidecar": True}))
    keeps_id, resets, pause_ends = draw.random() < 0.5, draw.random() < 0.5, draw.choice((at + 9, 49))

    def restart():
        first.kill(**how)
        producers.append(fleet.restart(first, keeps_id))

    return {
        "none": [],
        "a write stalls past its timeout": [(at, lambda: stall(STALL_S))],
        "a write lands after its error": [(at, lambda: stall(STALL_S, gives_up_s=0.02))],
        "a write stalls briefly": [(at, lambda: stall(10))],
        "the prefill server restarts": [(at, restart)],
        "the prefill server restarts while its writes are stalled": [
            (at, lambda: stall(STALL_S)),
            (at + 15, restart),
        ],
        "a connection is forgotten": [(at, lambda: first.forget_connections(resets))],
        "a server is paused": [(at, paused.pause), (pause_ends, paused.resume)],
    }[mishap]


def outcome(seed):
    """What became of each decode leg, by its story, and what went wrong for the servers."""
    from kv_patches.verify import Fault
    from kv_patches.verify.harness.mooncake import ranks
    from kv_patches.verify.harness.mooncake.fleet import TIMEOUT_S, MooncakeFleet, prompt

    draw, legs, events, bystanders = random.Random(seed), {}, [], []
    sizes = [draw.choice((1, 1, 2, 4)) for _ in range(3)] if ranks.TAKES_UNEQUAL_TP else [1 + seed % 2] * 3
    stages = [draw.choice((1, 1, 1, 2)) if ranks.TAKES_PP else 1 for _ in range(3)]
    if draw.random() < 0.6:  # Stock serves little between unlike layouts, and so would show little.
        sizes, stages = sizes[:1] * 3, stages[:1] * 3
    policy, mishap = draw.choice(("fail", "recompute")), MISHAPS[seed % len(MISHAPS)]
    with MooncakeFleet(
        policy=policy, is_child=seed % 3 == 0, protocol=("rdma", "tcp")[seed % 3 > 0]
    ) as fleet:
        roles = zip(("kv_producer", "kv_consumer", "kv_consumer"), sizes, stages, strict=True)
        first, *decoders = (
            fleet.start(role, tp=tp, pp=pp, pool=48, token_budget=24) for role, tp, pp in roles
        )
        producers, write_s = [first], draw.choice((0.001, 0.035, 0.1))
        fleet.loop.write_s = lambda: write_s

        def prefill(name, tokens):
            legs[f"prefill of {name}"] = producers[-1].prefill(name, tokens)

        def decode(name, tokens, replica, label=""):
            legs[name + label] = decoders[replica].decode(name, tokens, producers[-1])

        def abort(name):
            legs[name].abort()

        def fill_caches():
            for server in decoders:
                bystanders.extend(fleet.overwrite(server))

        def read_caches():
            for leg in list(bystanders):
                bystanders.append(leg.server.send(list(leg.job.prompt), 2))

        for number in range(10):
            story, tokens, replica = (
                draw.choice(STORIES),
                prompt(number, draw.randint(3, 14)),
                draw.randrange(2),
            )
            name, start = f"{story} {number}", draw.randrange(30)
            prefill_at, decode_at, again = (
                start + draw.randrange(4),
                start + draw.randrange(4),
                draw.randrange(8),
            )
            if not story.startswith("decode only"):
                events.append((prefill_at, functools.partial(prefill, name, tokens)))
            if story != "prefill only":
                at = 50 if story.endswith("timeout") else decode_at
                events.append((at, functools.partial(decode, name, tokens, replica)))
            events += {
                "decode only, and its client leaves": [(decode_at + again, functools.partial(abort, name))],
                "decode is aborted": [(decode_at + again, functools.partial(abort, name))],
                "prefill is aborted": [
                    (prefill_at + again % 2, functools.partial(abort, f"prefill of {name}"))
                ],
                "prefill is sent twice": [(prefill_at + again, functools.partial(prefill, name, tokens))],
                "decode is sent twice": [
                    (decode_at + again, functools.partial(decode, name, tokens, 1 - replica, " again"))
                ],
                "both legs come again, the prefill leg late": [
                    (46, functools.partial(decode, name, tokens, 1 - replica, " again")),
                    (49, functools.partial(prefill, name, tokens)),
                ],
            }.get(story, [])
        events += mishap_events(mishap, draw, fleet, producers, decoders)
        events += [(at, lambda: fleet.overwrite(producers[-1])) for at in draw.sample(range(45), 2)]
        # Other requests take the blocks of loads that have failed, and read them once the stall is over.
        events += [(47, lambda: fleet.wait(STALL_S / 2)), (48, fill_caches)]
        events += [(49, lambda: fleet.wait(STALL_S)), (49, read_caches), (49, lambda: fleet.wait(TIMEOUT_S))]

        fault = None
        try:
            for step in range(51):
                for at, event in events:
                    if at == step:
                        event()
                fleet.step()
            fleet.check_drained(within_s=3 * TIMEOUT_S)
        except (Fault, AssertionError, KeyError) as error:
            fault = repr(error)
    decoded = {name: leg for name, leg in legs.items() if not name.startswith("prefill of")}
    return {
        "legs": {name: leg.result.name for name, leg in decoded.items()},
        "loaded": {name: leg.loaded_tokens for name, leg in decoded.items()},
        "bystanders": sorted({leg.result.name for leg in bystanders}),
        "fault": fault,
        "mishap": mishap,
    }


if __name__ == "__main__":
    from kv_patches.verify.harness import host

    host.prepare(load_plugins=False)
    logging.disable(logging.ERROR)
    print(MARK + json.dumps([outcome(seed) for seed in range(int(sys.argv[1]))]))
