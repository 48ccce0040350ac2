"""Seeded traffic between one prefill and two decode servers, with routers and clients that misbehave.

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
)


def outcome(seed):
    """What became of each decode leg, by its story, and what went wrong for the servers."""
    from kv_patches.verify import Fault
    from kv_patches.verify.harness.mooncake import ranks
    from kv_patches.verify.harness.mooncake.fleet import TIMEOUT_S, MooncakeFleet, prompt

    draw, legs, events = random.Random(seed), {}, []
    sizes = [draw.choice((1, 1, 2, 4)) for _ in range(3)] if ranks.TAKES_UNEQUAL_TP else [1 + seed % 2] * 3
    stages = [draw.choice((1, 1, 1, 2)) if ranks.TAKES_PP else 1 for _ in range(3)]
    with MooncakeFleet(policy=draw.choice(("fail", "recompute")), is_child=seed % 3 == 0) as fleet:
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
            }.get(story, [])
        if seed % 4 == 1:
            events.append((draw.randrange(30), lambda: producers.append(fleet.restart(first, seed % 8 == 1))))
        events += [(at, lambda: fleet.overwrite(producers[-1])) for at in draw.sample(range(45), 2)]
        events.append((49, lambda: fleet.wait(TIMEOUT_S + 20)))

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
    results = {name: leg.result.name for name, leg in legs.items() if not name.startswith("prefill of")}
    return {"legs": results, "fault": fault, "restarts": len(producers) > 1}


if __name__ == "__main__":
    from kv_patches.verify.harness import host

    host.prepare(load_plugins=False)
    logging.disable(logging.ERROR)
    print(MARK + json.dumps([outcome(seed) for seed in range(int(sys.argv[1]))]))
