"""What each router sends for one client's request, and what it does when a connection breaks.

A router's `serve` is a generator that yields once for each step that it waits, and is closed if the client
leaves. It returns the decode leg whose answer the client gets. Each class names the source that it follows.
"""

import contextlib
import itertools
from dataclasses import dataclass

from vllm.sampling_params import RequestOutputKind

from kv_patches.verify.harness.handoff.completions import CompletionCall

PREFILL, DECODE = "prefill", "decode"
ATTEMPTS = 3


@dataclass(frozen=True)
class Client:
    body: dict
    arrives: int = 0
    leaves_after: int | None = None
    breaks: tuple[str, int] | None = None
    """The first connection to that server breaks after so many steps."""
    lag: int = 0
    """The steps that the router takes between two legs."""
    pinned: bool = False
    """The router chooses the DP engine. Otherwise the API server spreads the requests."""


class RouterError(Exception):
    """The client gets an HTTP error."""


class BrokenConnectionError(RouterError):
    """The server sees its client leave."""


class Router:
    def __init__(self, deployment, client, name):
        self.deployment, self.client, self.name = deployment, client, name
        self.legs = {PREFILL: [], DECODE: []}
        self.background = []
        """Generators that go on after the client has left."""
        self.luck = set()
        """The reasons of `compare.LUCK` that this request has met."""
        self.has_abandoned_a_hand_off = False
        """So the prefill server may hold blocks until its timeout."""
        self._breaks = client.breaks

    def send(self, side, body, params, header=None, rank=None, **options):
        server = self.deployment.api_servers[side]
        options["data_parallel_rank"] = (
            self.deployment.rank(side, self.client.pinned) if rank is None else rank
        )
        body = {**body, "kv_transfer_params": params}
        self.legs[side].append(CompletionCall(server, body, header or self.name, **options))
        return self.legs[side][-1]

    def hang_up(self, side, call):
        call.abort()
        call.clean_up()

    def wait(self, side, call):
        try:
            for steps in itertools.count():
                if self._breaks == (side, steps):
                    self._breaks = None
                    raise BrokenConnectionError
                if call.done:
                    break
                yield
        except (BrokenConnectionError, GeneratorExit):
            self.has_abandoned_a_hand_off |= side == PREFILL
            if not call.done:
                self.hang_up(side, call)
            raise
        if call.outcome == "error":
            call.clean_up()
            raise RouterError(f"the {side} leg failed")
        return call

    def ask(self, side, body, params, **options):
        return self.wait(side, self.send(side, body, params, **options))

    def prefill(self, body, **options):
        """Returns the prefill leg, and the `kv_transfer_params` for the decode leg."""
        rank, sending, pulling = self.deployment.pair_up(self.client.pinned)
        body = {**body, "max_tokens": 1, "stream": False}
        call = yield from self.ask(PREFILL, body, sending, rank=rank, **options)
        abandoned, self.has_abandoned_a_hand_off = self.has_abandoned_a_hand_off, True
        yield from range(self.client.lag)
        self.has_abandoned_a_hand_off = abandoned
        return call, pulling or self.hand_off_of(call)

    def hand_off_of(self, call):
        return call.hand_off


def retrying(attempt, error=RouterError):
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(error):
            return (yield from attempt())
    return (yield from attempt())


class VllmRouter(Router):
    """vllm-router 0.1.17, `process_vllm_two_stage_request` in src/routers/http/vllm_pd_router.rs.

    With NIXL and with Mooncake, the decode leg follows the prefill leg's answer. Neither is tried again.
    """

    def serve(self):
        _, params = yield from self.prefill({**self.client.body, "min_tokens": 1})
        return (yield from self.ask(DECODE, self.client.body, params))


class AppendsFirstToken(Router):
    """The client gets the prefill server's token at once, and the decode prompt ends with that token.

    The proxy in LMCache's examples/disagg_prefill does so, and those that are derived from it.
    """

    def serve(self):
        body = self.client.body
        call, params = yield from self.prefill(body)
        return (yield from self.ask(DECODE, continued(body, call.streams[0].tokens[0]), params))


def continued(body, tokens):
    max_tokens = max(1, body["max_tokens"] - len(tokens))
    return {**body, "prompt": [*body["prompt"], *tokens], "max_tokens": max_tokens}


class LlmdNixl(Router):
    """llm-d-router v0.9.0, `handleNIXLV2` in pkg/sidecar/proxy/connector_nixlv2.go.

    With `--prefill-max-retries`, a prefill leg whose connection breaks goes again under the same id.
    """

    def serve(self):
        _, params = yield from retrying(lambda: self.prefill(self.client.body), BrokenConnectionError)
        return (yield from self.ask(DECODE, self.client.body, params))


class LlmdMooncake(Router):
    """llm-d-router at ebab68792, `handleMooncake` in pkg/sidecar/proxy/connector_mooncake.go.

    Both legs leave at once. Nobody reads the prefill leg's answer, and it goes on if the client leaves.
    """

    def serve(self):
        rank, sending, pulling = self.deployment.pair_up(self.client.pinned)

        def prefill():
            yield from range(self.client.lag)
            self.send(PREFILL, {**self.client.body, "max_tokens": 1, "stream": False}, sending, rank=rank)

        self.background.append(prefill())
        return (yield from self.ask(DECODE, self.client.body, pulling))


class Dynamo(Router):
    """NVIDIA Dynamo. Its workers call the engine themselves, so no clean-up request is ever sent.

    From ai-dynamo 1.4.2, dynamo/vllm/handlers.py: both legs are read as deltas, and the abort of a decode
    leg waits for its first output. From lib/llm/src/kv_router/prefill_router/admission.rs at 05c92f57: the
    hand-off is that of the first output, and the decode leg waits for the last. From lib/llm/src/migration.rs
    at 0135b9a5: after a disconnect both legs go again, with the tokens so far at the end of the prompt.
    """

    def send(self, side, body, params, **options):
        return super().send(side, body, params, output_kind=RequestOutputKind.DELTA, **options)

    def hang_up(self, side, call):
        def abort():
            while side == DECODE and not (call.done or call.streams[0].outputs):
                yield
            call.abort()

        self.background.append(abort())

    def hand_off_of(self, call):
        if not call.hand_offs[0]:
            raise RouterError("the prefill worker's first output has no hand-off")
        return call.hand_offs[0]

    def serve(self):
        body = self.client.body

        def attempt():
            nonlocal body
            _, params = yield from self.prefill({**body, "min_tokens": 1})
            call = self.send(DECODE, body, params)
            try:
                return (yield from self.wait(DECODE, call))
            except BrokenConnectionError:
                body = continued(body, tokens_so_far(call))
                raise

        return (yield from retrying(attempt, BrokenConnectionError))


def tokens_so_far(call):
    return call.streams[0].tokens.get(0, [])


def is_to_be_recomputed(call):
    """vllm-ascend's recompute scheduler ends a request with this reason, where vLLM's would preempt it.

    The proxies look only at the first choice of each chunk. Here any sample counts, so that all are finished.
    """
    endings = [each for stream in call.streams for each in stream.endings.values()]
    return any(each.stop_reason == "recomputed" for each in endings)


class AscendProxy(Router):
    """vllm-ascend v0.23.0, examples/disaggregated_prefill_v1/load_balance_proxy_server_example.py.

    Each leg is tried three times under one id, so a decode leg comes again with the same hand-off. After
    "recomputed", both legs go again under a new id, with the tokens so far at the end of the prompt.
    """

    def serve(self):
        body = self.client.body
        for number in itertools.count():
            call = yield from self._both_legs(body, f"{self.name}-{number}")
            if not is_to_be_recomputed(call):
                return call
            body = continued(body, tokens_so_far(call))

    def _both_legs(self, body, header):
        _, params = yield from retrying(lambda: self.prefill({**body, "min_tokens": 1}, header=header))
        attempts = itertools.count()

        def decode():
            if next(attempts):
                self.luck.add("repeated")
                yield from range(self.client.lag)
            return (yield from self.ask(DECODE, body, params, header=header))

        return (yield from retrying(decode))


class AscendLayerwiseProxy(Router):
    """vllm-ascend v0.23.0, examples/disaggregated_prefill_v1/load_balance_proxy_layerwise_server_example.py.

    The decode leg goes first. The decode server calls back with its blocks, and the proxy then sends the
    prefill leg, which goes on if the client leaves. Each leg is tried three times. After "recomputed", the
    decode leg goes again with the tokens so far. The id stays, and so does the prefill leg's prompt.
    """

    def serve(self):
        body = self.client.body
        self.deployment.callbacks[f"cmpl-{self.name}-0"] = self._on_callback
        params = {"do_remote_decode": False, "do_remote_prefill": True, "metaserver": "scripted"}
        while True:
            call = yield from retrying(lambda body=body: self.ask(DECODE, body, params))
            if not is_to_be_recomputed(call):
                return call
            body = continued(body, tokens_so_far(call))
            if len(body["prompt"]) > len(self.client.body["prompt"]) + 1:
                self.luck.add("outgrown")

    def _on_callback(self, params, call_back):
        def prefill():
            yield from range(self.client.lag)
            body = {**self.client.body, "max_tokens": 1, "min_tokens": 1, "stream": False}
            with contextlib.suppress(RouterError):
                yield from retrying(lambda: self.ask(PREFILL, body, params))
            call_back.set_result(None)

        self.background.append(prefill())
