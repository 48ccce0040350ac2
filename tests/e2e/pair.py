"""Prefill and decode servers joined by Mooncake or NIXL over TCP, and the client that a router would be.

    with running(PrefillServer(model, log=...), DecodeServer(model, log=...)) as (prefill, decode):
        answers = ask_all(Pair(prefill, decode).complete, prompts)

With NIXL, both are a `NixlServer`, and the client is a `NixlPair`. `Router` is the real vllm-router.
`Single(server)` is the client of a router, or of one server on its own, whose answers are the expected ones.
"""

import asyncio
import importlib.metadata
import json
import sys
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tests.e2e.server import MODEL_NAME, Process, Server, ServerError, environment, free_port


def mooncake(role, extra=None, **settings):
    """The arguments that give a server the connector."""
    config = {
        "kv_connector": "MooncakeConnector",
        "kv_role": role,
        "kv_connector_extra_config": {"mooncake_protocol": "tcp", **(extra or {})},
        **settings,
    }
    return "--kv-transfer-config", json.dumps(config)


def check_mooncake(device):
    if device == "cuda" and any(importlib.metadata.distributions(name="mooncake-transfer-engine-non-cuda")):
        raise ServerError(
            "mooncake-transfer-engine-non-cuda cannot move GPU memory. Uninstall it, and install "
            "mooncake-transfer-engine-cuda13 (mooncake-transfer-engine for CUDA 12), 0.3.13.post1 or later."
        )


class PrefillServer(Server):
    def __init__(self, model, *arguments, env=None, extra=None, **options):
        port = free_port()
        self.bootstrap_url = f"http://127.0.0.1:{port}"
        env = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(port), **(env or {})}
        super().__init__(model, *mooncake("kv_producer", extra), *arguments, env=env, **options)
        check_mooncake(self.device)

    def engine_id(self):
        return httpx.get(f"{self.bootstrap_url}/query", trust_env=False).json()["0"]["engine_id"]


class DecodeServer(Server):
    def __init__(self, model, *arguments, on_failure="fail", extra=None, **options):
        connector = mooncake("kv_consumer", extra, kv_load_failure_policy=on_failure)
        super().__init__(model, *connector, *arguments, **options)


class NixlServer(Server):
    def __init__(self, model, role, *arguments, on_failure="fail", lease_s=30, engine_id=None, **options):
        """`beside` lists other connectors' configs, which then follow NIXL under a `MultiConnector`."""
        beside, device = options.pop("beside", None), options.get("device", "cpu")
        connector = options.pop("connector", "NixlConnector")
        config = {"kv_connector": connector, "kv_role": role, "kv_buffer_device": device}
        config["kv_connector_extra_config"] = {"kv_lease_duration": lease_s, **options.pop("extra", {})}
        if beside is not None:
            children = {"connectors": [config, *beside]}
            config = {**config, "kv_connector": "MultiConnector", "kv_connector_extra_config": children}
        config |= {"kv_load_failure_policy": on_failure, "engine_id": engine_id}
        env = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            "UCX_TLS": "tcp" if device == "cpu" else "tcp,cuda",
            "UCX_NET_DEVICES": "lo",
            **options.pop("env", {}),
        }
        super().__init__(model, "--kv-transfer-config", json.dumps(config), *arguments, env=env, **options)


class Router(Process):
    """vllm-router in front of one pair. Start it once both servers are up."""

    def __init__(self, prefill, decode, *arguments, log):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [Path(sys.executable).with_name("vllm-router"), "--host", "127.0.0.1", "--port", port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--vllm-pd-disaggregation", "--decode", decode.url, "--prefill", prefill.url]
        if isinstance(prefill, NixlServer):
            command += ["--kv-connector", "nixl"]
        else:
            command += [httpx.URL(prefill.bootstrap_url).port, "--kv-connector", "mooncake"]
        super().__init__([*command, *arguments], environment(), log)

    def is_ready(self):
        try:
            return httpx.get(f"{self.url}/health", trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False


@dataclass(frozen=True)
class Answer:
    """It has tokens, or an error, or neither if the request hung."""

    seconds: float
    tokens: tuple[int, ...] | None = None
    text: str | None = None
    error: str | None = None
    body: dict | None = field(default=None, repr=False)
    """The whole response, where `tokens` and `text` are those of its first choice."""

    @property
    def hung(self):
        return self.tokens is None and self.error is None

    @property
    def failed(self):
        """Whether the server answered, with an error of its own."""
        return self.error is not None and self.error.startswith("500")


async def post(server, prompt, max_tokens, timeout_s, **fields):
    """One greedy completion. At the timeout the client disconnects."""
    body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True, **fields}
    start = time.monotonic()
    # The servers speak plain HTTP, and loading certificates would take longer than a request.
    async with httpx.AsyncClient(timeout=None, trust_env=False, verify=False) as client:
        try:
            response = await asyncio.wait_for(
                client.post(f"{server.url}/v1/completions", json=body), timeout_s
            )
        except asyncio.TimeoutError:
            return Answer(time.monotonic() - start)
        except httpx.TransportError as error:
            return Answer(time.monotonic() - start, error=repr(error))
    seconds = time.monotonic() - start
    if response.status_code != 200:
        return Answer(seconds, error=f"{response.status_code} {response.text}")
    body = response.json()
    choice = body["choices"][0]
    return Answer(seconds, tuple(choice["token_ids"]), choice["text"], body=body)


class Single:
    def __init__(self, server):
        self.server = server

    async def complete(self, prompt, max_tokens=8, timeout_s=60, **fields):
        return await post(self.server, prompt, max_tokens, timeout_s, **fields)


class Pair:
    def __init__(self, prefill, decode):
        self.servers = self.prefill, self.decode = prefill, decode
        self.engine_id = prefill.engine_id()

    async def complete(self, prompt, max_tokens=8, timeout_s=60, **fields):
        """Sends the prompt to both servers at once, and returns the decode server's answer."""
        transfer_id = uuid.uuid4().hex
        _, answer = await asyncio.gather(
            self.ask_prefill(transfer_id, prompt, timeout_s),
            self.ask_decode(transfer_id, prompt, max_tokens, timeout_s, **fields),
        )
        return answer

    async def ask_prefill(self, transfer_id, prompt, timeout_s=60):
        parameters = {"transfer_id": transfer_id, "do_remote_decode": True, "do_remote_prefill": False}
        return await post(self.prefill, prompt, 1, timeout_s, kv_transfer_params=parameters)

    async def ask_decode(self, transfer_id, prompt, max_tokens=8, timeout_s=60, **fields):
        parameters = {
            "transfer_id": transfer_id,
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "remote_bootstrap_addr": self.prefill.bootstrap_url,
            "remote_engine_id": self.engine_id,
        }
        return await post(self.decode, prompt, max_tokens, timeout_s, kv_transfer_params=parameters, **fields)


class NixlPair:
    def __init__(self, prefill, decode):
        self.servers = self.prefill, self.decode = prefill, decode

    async def complete(self, prompt, max_tokens=8, timeout_s=60, **fields):
        """Asks the prefill server, and passes its hand-off to the decode server."""
        first = await self.ask_prefill(prompt, timeout_s, **fields)
        if first.body is None:
            return first
        return await self.ask_decode(
            first.body["kv_transfer_params"], prompt, max_tokens, timeout_s, **fields
        )

    async def ask_prefill(self, prompt, timeout_s=60, **fields):
        """The hand-off is `body["kv_transfer_params"]` of the answer."""
        parameters = {"do_remote_decode": True, "do_remote_prefill": False}
        parameters |= dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
        return await post(self.prefill, prompt, 1, timeout_s, kv_transfer_params=parameters, **fields)

    async def ask_decode(self, hand_off, prompt, max_tokens=8, timeout_s=60, **fields):
        return await post(self.decode, prompt, max_tokens, timeout_s, kv_transfer_params=hand_off, **fields)


async def gather(complete, prompts, concurrency=16, **options):
    """The answers of `complete`, in the order of the prompts."""
    slots = asyncio.Semaphore(concurrency)

    async def one(prompt):
        async with slots:
            return await complete(prompt, **options)

    return await asyncio.gather(*map(one, prompts))


def ask_all(complete, prompts, concurrency=16, **options):
    return asyncio.run(gather(complete, prompts, concurrency, **options))
