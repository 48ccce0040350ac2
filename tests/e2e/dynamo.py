"""NVIDIA Dynamo's front end and its vLLM workers. They find each other through files."""

import asyncio
import json
import re
import shutil
import sys
import time

import httpx

from tests.e2e.pair import Answer, NixlServer
from tests.e2e.server import FORK, Process, environment, free_port


def chat_model(model, folder):
    """A copy with what Dynamo's front end needs. Its chat template adds no token to a message."""
    shutil.copytree(model, folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"bos_token": "t1", "eos_token": "t2", "chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _variables(discovery):
    on_loopback = ("DYN_HTTP_HOST", "DYN_SYSTEM_HOST", "DYN_TCP_RPC_HOST")
    return {
        **dict.fromkeys(on_loopback, "127.0.0.1"),
        "DYN_TCP_RESPONSE_STREAM_HOST": "lo",
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(discovery),
        "DYN_REQUEST_PLANE": "tcp",
        "DYN_EVENT_PLANE": "zmq",
    }


class Worker(NixlServer):
    """It takes the arguments of `vllm serve`, and has vLLM's metrics on its own port."""

    def __init__(self, model, name, mode, *arguments, discovery, **options):
        super().__init__(model, "kv_both", *arguments, env=FORK | _variables(discovery), **options)
        self.env["DYN_SYSTEM_PORT"] = str(self.port)
        # Dynamo's Kubernetes operator sets this, and the worker then runs Dynamo's own scheduler class.
        self.env["DYN_FORWARDPASS_METRIC_PORT"] = str(free_port())
        for_engine = self.command[self.command.index("--port") + 2 :]
        self.command = [sys.executable, "-m", "dynamo.vllm", "--model", str(model), *for_engine]
        self.command += ["--served-model-name", name, "--namespace", name, "--disaggregation-mode", mode]

    def is_ready(self):
        return super().is_ready() and "generate" in self.get("/health").text


class FrontEnd(Process):
    def __init__(self, discovery, log):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        variables = _variables(discovery) | {"DYN_HTTP_PORT": str(port), "HOME": str(discovery.parent)}
        super().__init__([sys.executable, "-m", "dynamo.frontend"], environment(**variables), log)

    async def complete(self, prompt, model, timeout_s=120, **fields):
        """The answer's `tokens` are those of each sample, every one of which is greedy."""
        message = {"role": "user", "content": " ".join(f"t{token}" for token in prompt)}
        body = {"model": model, "messages": [message], "max_tokens": 8, "ignore_eos": True}
        body |= {"temperature": 1, "top_k": 1, **fields}
        start = time.monotonic()
        async with httpx.AsyncClient(timeout=None, trust_env=False, verify=False) as client:
            try:
                post = client.post(f"{self.url}/v1/chat/completions", json=body)
                response = await asyncio.wait_for(post, timeout_s)
            except asyncio.TimeoutError:
                return Answer(time.monotonic() - start)
            except httpx.TransportError as error:
                return Answer(time.monotonic() - start, error=repr(error))
        seconds = time.monotonic() - start
        if response.status_code != 200:
            return Answer(seconds, error=f"{response.status_code} {response.text}")
        texts = [choice["message"]["content"] for choice in response.json()["choices"]]
        return Answer(seconds, tuple(tuple(map(int, re.findall(r"t(\d+)", text))) for text in texts))
