"""Two HTTP servers that answer as a vLLM pair does, for what a real pair on CPU cannot be made to do."""

import contextlib
import json
import random
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BLOCK = 16


class ToyServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.counters, self.generator = [], Counter(), random.Random(0)
        self.noise, self.key, self.details, self.has_metrics = 0, None, None, True
        self.reach = 1000
        """The last tokens, on which an answer depends."""
        self.step = 2**-20
        """In which logits are rounded."""
        self.load = lambda tokens: tokens
        """Gives the KV that a pull brings, or None if the server computes it."""
        self.verdict = lambda tokens: None
        """Gives the checksum's verdict on a pull."""
        self.meanwhile = lambda: None
        self.intercept = lambda path, body: None
        """Gives a status and a body to answer with instead."""

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "toy", "max_model_len": 200}]}
        if path == "/query":
            return 200, {"0": {"engine_id": "first"}, "1": {"engine_id": "second"}}
        if path == "/metrics" and self.has_metrics:
            return 200, self.metrics()
        return (200, self.complete(body)) if path == "/v1/completions" else (404, {})

    def metrics(self):
        names = {
            "loaded": 'vllm:external_prefix_cache_hits_total{engine="0"}',
            "needed": 'vllm:external_prefix_cache_queries_total{engine="0"}',
            "computed": 'vllm:prompt_tokens_by_source_total{source="local_compute"}',
            "failed": "kv_patches_failed_loads_total",
        }
        lines = [f"{name} {self.counters[key]:e}" for key, name in names.items()]
        lines += [f'vllm:cache_config_info{{block_size="{BLOCK}",mamba_block_size="None"}} 1.0']
        return "\n".join([*lines, 'kv_patches_info{version="7"} 1.0', 'kv_patches_active{patch="a.b"} 1.0'])

    def complete(self, body):
        prompt, parameters = body["prompt"], body.get("kv_transfer_params", {})
        if parameters.get("do_remote_decode"):
            hand_off = {"do_remote_prefill": True, "remote_block_ids": [prompt]}
            hand_off["kv_patches_check"] = parameters.get("kv_patches_check")
            return {"kv_transfer_params": None if "transfer_id" in parameters else hand_off}
        loaded = self.load(prompt) if parameters else None
        self.counters.update({"loaded" if loaded else "computed": len(prompt), "needed": len(prompt)})
        self.meanwhile()
        if "logprobs" not in body:
            verdict = parameters.get("kv_patches_check") and self.verdict(prompt)
            return {"kv_transfer_params": verdict and {"kv_patches_verdict": verdict}}
        context, top = list(loaded or prompt), []
        for _ in range(body["max_tokens"]):
            model = random.Random(str(context[-self.reach :]))
            exact = {token: -3 * model.random() for token in range(1000, 1008)}
            scores = Counter(
                {token: self.generator.gauss(value, self.noise) for token, value in exact.items()}
            )
            scores = Counter({token: round(value / self.step) * self.step for token, value in scores.items()})
            context.append(scores.most_common(1)[0][0])
            top.append({f"token_id:{token}": value for token, value in scores.most_common(body["logprobs"])})
        logprobs = {"tokens": [f"token_id:{token}" for token in context[len(prompt) :]], "top_logprobs": top}
        details = {"cached_tokens": self.details(loaded or ())} if self.details else None
        return {"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens_details": details}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.seen.append((self.path, body, self.headers))
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            status, answer = 401, {}
        else:
            status, answer = server.intercept(self.path, body) or server.answer(self.path, body)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            if status == 307:
                self.send_header("Location", answer)
            self.end_headers()
            self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def toy_server():
    with ToyServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
