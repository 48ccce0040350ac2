"""A seed's servers, router and clients, and what became of each client."""

import importlib.util
import itertools
import logging
import random
import traceback
from dataclasses import dataclass
from pathlib import Path

from kv_patches.runtime import logger
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.server import answers
from tests.ut.routers import deployments, routers
from tests.ut.routers.routers import DECODE, PREFILL, Client

STEP_S, QUICK_STEPS, ROUNDS = 0.01, 120, 6
if importlib.util.find_spec("vllm_ascend"):
    from tests.ut.routers import ascend

    ROUTES = {
        "vllm-ascend's proxy": (routers.AscendProxy, ascend.Pulling),
        "vllm-ascend's layerwise proxy": (routers.AscendLayerwiseProxy, ascend.Layerwise),
    }
else:
    ROUTES = {
        "vllm-router, NIXL": (routers.VllmRouter, deployments.Nixl),
        "Dynamo, NIXL": (routers.Dynamo, deployments.Nixl),
        "llm-d, NIXL": (routers.LlmdNixl, deployments.Nixl),
        "first token appended, NIXL": (routers.AppendsFirstToken, deployments.Nixl),
        "vllm-ascend's proxy, NIXL": (routers.AscendProxy, deployments.Nixl),
        "vllm-router, Mooncake": (routers.VllmRouter, deployments.Mooncake),
        "Dynamo, Mooncake": (routers.Dynamo, deployments.Mooncake),
        "llm-d, Mooncake": (routers.LlmdMooncake, deployments.Mooncake),
    }


@dataclass(frozen=True)
class Schedule:
    seed: int
    route: str
    engines: dict
    policy: str
    clients: list


def schedule(route, seed):
    generator = random.Random(f"{route} {seed}")
    choice, router = generator.choice, ROUTES[route][0]
    prefill = Setup(
        pool=choice((9, 14, 40)),
        async_scheduling=choice((False, True)),
        prefix_caching=choice((False, True, True)),
        long_prefill_threshold=choice((0, 8, 8)),
    )
    decode = Setup(
        pool=choice((12, 64, 64)),
        async_scheduling=choice((False, True)),
        prefix_caching=choice((False, True)),
    )
    engines = {PREFILL: [prefill] * choice((1, 1, 1, 2)), DECODE: [decode] * choice((1, 1, 2))}
    shared = generator.choices(range(answers.VOCABULARY), k=8)
    clients = [_client(generator, router, shared) for _ in range(generator.randint(2, 5))]
    return Schedule(seed, route, engines, choice(("fail", "recompute")), clients)


def _client(generator, router, shared):
    choice, randint = generator.choice, generator.randint

    def prompt():
        return [*shared[: choice((0, 0, 8))], *generator.choices(range(answers.VOCABULARY), k=randint(2, 18))]

    body = {"prompt": prompt(), "max_tokens": randint(2, 8), "n": choice((1, 1, 2, 2, 3, 4))}
    body["stream"] = choice((False, True))
    if router is routers.AscendLayerwiseProxy and generator.random() < 0.9:
        body["n"] = 1  # The proxy does not know the id of a sample, so on stock each one hangs.
    if router in (routers.VllmRouter, routers.LlmdNixl, routers.LlmdMooncake) and generator.random() < 0.1:
        body["prompt"] = [body["prompt"], choice((body["prompt"], prompt()))]
    accident = choice((None, None, None, "leaves", PREFILL, DECODE))
    return Client(
        body,
        arrives=randint(0, 12),
        leaves_after=randint(0, 12) if accident == "leaves" else None,
        breaks=(accident, randint(0, 5)) if accident in (PREFILL, DECODE) else None,
        lag=choice((0, 1, 4)),
        pinned=generator.random() < 0.25,
    )


class _Exchange:
    """One client and its router."""

    def __init__(self, router):
        self.router, self.client = router, router.client
        self.outcome, self.answer = None, None
        self._serving = router.serve()

    def step(self, now):
        age = now - self.client.arrives
        try:
            if self.outcome is None and age == self.client.leaves_after:
                self._serving.close()
                self.outcome = "left"
            elif self.outcome is None and age >= 0:
                next(self._serving)
        except StopIteration as end:
            self.answer, self.outcome = end.value, end.value.outcome
        except routers.BrokenConnectionError:
            self.outcome = "left"
        except routers.RouterError as error:
            self.outcome = f"error: {error}"
        for task in list(self.router.background):
            if next(task, self) is self:
                self.router.background.remove(task)

    def result(self, spared, decode, has_preempted):
        legs, luck = self.router.legs[DECODE], set(self.router.luck)
        for leg in legs:
            if any(each.prompt != leg.streams[0].prompt for each in leg.streams):
                luck.add("mixed")
            blocks = sum(-(-each.num_prompt_tokens // decode.block_size) for each in leg.requests)
            if len(leg.requests) > 1 and (blocks > decode.pool or has_preempted):
                luck.add("crowded")
        requests = self.answer.requests if self.answer else ()
        return {
            "outcome": "wrong" if any(map(_has_a_wrong_token, legs)) else self.outcome or "hangs",
            "loaded": sum(spared[each.request_id] for each in requests),
            "computed": sum(each.num_prompt_tokens - spared[each.request_id] for each in requests),
            "samples": len(requests),
            "luck": sorted(luck),
            "abandoned": self.router.has_abandoned_a_hand_off,
            "legs": [len(each) for each in self.router.legs.values()],
        }


def _has_a_wrong_token(call):
    """A leg that is cut short counts too."""
    samples = [(stream.prompt, tokens) for stream in call.streams for tokens in stream.tokens.values()]
    return any(tokens != answers.answer(prompt, len(tokens)) for prompt, tokens in samples)


def _note_spared_tokens(server, spared):
    """For each request, the tokens that it has when it first runs: from a load, or from the prefix cache."""
    inner = server.executor.around_step

    def note(run, batch):
        for request in batch.scheduled_new_reqs:
            spared.setdefault(request.req_id, request.num_computed_tokens)
        return inner(run, batch)

    server.executor.around_step = note


class _Refusals(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        if "refused the hand-off" in record.getMessage():
            self.messages.append(record.getMessage())


def run(plan):
    """Time hardly passes at first. Then it passes until every timeout has had its turn."""
    router, kind = ROUTES[plan.route]
    spared, refusals, result = {}, _Refusals(), {}
    logger.addHandler(refusals)
    with kind(plan, random.Random(plan.seed)) as deployment:
        for server in deployment.servers[DECODE]:
            _note_spared_tokens(server, spared)
        exchanges = [
            _Exchange(router(deployment, client, f"client{number}"))
            for number, client in enumerate(plan.clients)
        ]
        try:
            _play(deployment, exchanges, result)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            result["death"] = f"{error!r} in {Path(place.filename).name}, at `{place.line}`"
        legs = [leg for each in exchanges for leg in each.router.legs[DECODE]]
        has_preempted = any(request.num_preemptions for leg in legs for request in leg.requests)
        result |= {
            "clients": [each.result(spared, plan.engines[DECODE][0], has_preempted) for each in exchanges],
            "refusals": refusals.messages,
        }
    logger.removeHandler(refusals)
    return result


def _play(deployment, exchanges, result):
    clock = itertools.count()

    def taken():
        return sum(map(deployment.taken_blocks, (PREFILL, DECODE)))

    def is_over():
        return all(each.outcome and not each.router.background for each in exchanges) and not taken()

    def steps(count, seconds):
        for _ in range(count):
            if not is_over():
                now = next(clock)
                for each in exchanges:
                    each.step(now)
                deployment.deliver()
                deployment.step(seconds)
                deployment.overwrite_freed_blocks()

    steps(QUICK_STEPS, STEP_S)
    result["needs_a_timeout"] = not is_over()
    for _ in range(ROUNDS):
        steps(6, deployment.timeout_s / 5)
        steps(QUICK_STEPS // 4, STEP_S)
    result["taken"] = taken()
