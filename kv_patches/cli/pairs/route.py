"""Sends a prompt through the pair as a router would, or to the prefill server alone.

Every request has a cache salt of its own. So it takes nothing from a prefix cache, and no other request
can be given its KV. The decode server only ever gets a hand-off, since some cannot prefill.
"""

import threading
import uuid
from dataclasses import dataclass, field

from kv_patches.cli.pairs import answers
from kv_patches.cli.pairs.answers import Completion
from kv_patches.cli.pairs.client import Endpoint, RequestFailed
from kv_patches.engine.added_fields import CHECK

Fields = dict[str, object]
_TO_DECODE: Fields = {"do_remote_decode": True, "do_remote_prefill": False, CHECK: True}
_FROM_PREFILL: Fields = {"do_remote_decode": False, "do_remote_prefill": True, CHECK: True}
_UNSET: Fields = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))


@dataclass
class PairRoute:
    prefill: Endpoint
    decode: Endpoint
    bootstrap: Endpoint | None
    model: str
    completions: int = 0
    _engines: list[tuple[str, str]] = field(default_factory=list)
    """Each of Mooncake's prefill engines, as its DP rank and its id."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def find_engines(self) -> None:
        if self.bootstrap:
            listed = self.bootstrap.json("/query")
            try:
                self._engines = [(str(int(rank)), entry["engine_id"]) for rank, entry in listed.items()]
            except (AttributeError, LookupError, TypeError, ValueError):
                self._engines = []
            if not self._engines:
                raise RequestFailed(f"{self.bootstrap.url}/query lists no prefill engine")

    def accepts(self, prompt: list[int]) -> None:
        self._complete(self.prefill, _salted(prompt) | answers.GREEDY | {"max_tokens": 1})

    def alone(self, prompt: list[int]) -> Completion:
        return Completion.of(self._complete(self.prefill, _salted(prompt) | answers.WITH_LOGPROBS))

    def through_pair(self, prompt: list[int], settings: Fields) -> object:
        """The decode server is asked only after the prefill server, so that it never waits in vain."""
        request = _salted(prompt)
        hand_off = {"kv_transfer_params": self._prefill(request)}
        return self._complete(self.decode, request | settings | hand_off)

    def _prefill(self, request: Fields) -> Fields:
        """Returns the decode server's kv_transfer_params."""
        parameters, pull, headers = _TO_DECODE | _UNSET, None, {}
        if self.bootstrap:
            with self._lock:
                self._engines.append(self._engines.pop(0))
                rank, engine_id = self._engines[-1]
            transfer = {"transfer_id": uuid.uuid4().hex}
            source = {"remote_bootstrap_addr": self.bootstrap.url, "remote_engine_id": engine_id}
            parameters, pull = _TO_DECODE | transfer, _FROM_PREFILL | transfer | source
            headers = {"X-data-parallel-rank": rank} if self._engines[1:] else {}
        settings = answers.GREEDY | {"max_tokens": 1, "kv_transfer_params": parameters}
        match self._complete(self.prefill, request | settings, headers):
            case {"kv_transfer_params": {"remote_block_ids": blocks} as hand_off}:
                # It would kill a stock decode server.
                if not isinstance(blocks, list) or all(group == [] for group in blocks):
                    raise RequestFailed("the prefill server handed off no blocks: see scheduler.kv-delivery")
                return dict(hand_off)
        if pull is None:
            raise RequestFailed(
                "the prefill server returned no hand-off. With vLLM's MooncakeConnector give --bootstrap, "
                "and otherwise check that --prefill is a server with a connector"
            )
        return pull

    def _complete(self, server: Endpoint, request: Fields, headers: dict[str, str] | None = None) -> object:
        with self._lock:
            self.completions += 1
        return server.json("/v1/completions", {"model": self.model, **request}, headers)


def _salted(prompt: list[int]) -> Fields:
    return {"prompt": prompt, "cache_salt": uuid.uuid4().hex}
