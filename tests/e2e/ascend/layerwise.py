"""A pair whose decode server allocates first, behind a proxy that acts as vllm-ascend's layerwise one."""

import asyncio
import contextlib
import json
import threading
import uuid
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.e2e.pair import NixlPair, post


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128


class LayerwisePair(NixlPair):
    """The proxy forgets a request when its client leaves, but lets a prefill leg that it has sent go on."""

    def __init__(self, prefill, decode):
        super().__init__(prefill, decode)
        self._open, self._url = {}, None
        self.takes_calls = threading.Event()
        """While it is clear, the decode server's calls wait in the proxy."""
        self.takes_calls.set()

    async def complete(self, prompt, max_tokens=8, timeout_s=60):
        name = uuid.uuid4().hex
        self._open[key := f"cmpl-{name}-0"] = name, prompt
        asked = {"do_remote_decode": False, "do_remote_prefill": True, "metaserver": self._url}
        try:
            return await self.ask_decode(asked, prompt, max_tokens, timeout_s, request_id=name)
        finally:
            del self._open[key]

    def _send_prefill_leg(self, params):
        self.takes_calls.wait(60)
        if (known := self._open.get(params["request_id"])) is None:
            return HTTPStatus.NOT_FOUND
        name, prompt = known
        leg = post(self.prefill, prompt, 1, 60, min_tokens=1, request_id=name, kv_transfer_params=params)
        return HTTPStatus.OK if asyncio.run(leg).tokens else HTTPStatus.BAD_GATEWAY

    @contextlib.contextmanager
    def proxy(self):
        answer = self._send_prefill_leg

        class Metaserver(BaseHTTPRequestHandler):
            def do_POST(self):
                status = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                with contextlib.suppress(ConnectionError):  # The decode server may have been killed.
                    self.send_response(status)
                    self.send_header("Content-Length", "0")
                    self.end_headers()

            def log_message(self, *_):
                pass

        with _Listener(("127.0.0.1", 0), Metaserver) as listener:
            self._url = f"http://127.0.0.1:{listener.server_port}/v1/metaserver"
            threading.Thread(target=listener.serve_forever, daemon=True).start()
            try:
                yield self
            finally:
                listener.shutdown()
