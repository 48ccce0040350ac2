"""Chains standalone vllm-omni stages behind /v1/chat/completions and /v1/audio/speech.

    python coordinator.py --stage http://thinker-a:8000,http://thinker-b:8000 --stage http://vocoder:8000

Each stage's reply is the next stage's request. The coordinator never looks inside a handle, and
never sees a hidden state.
"""

import argparse
import asyncio
import base64
import collections
import contextlib
import json
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import httpx
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

RUN = "/v1/stage/run"
CHAT = "/v1/chat/completions"
SHUN_S = 5

Json = dict[str, Any]
Headers = Mapping[str, str]
Attempt = Callable[[], Awaitable[Response]]


class StageFailed(Exception):
    def __init__(self, status: int, body: Json) -> None:
        super().__init__(body)
        self.status, self.body = status, body


class Stage:
    """The servers of one stage. A request goes to the least busy of those that answer."""

    def __init__(self, urls: list[str], client: httpx.AsyncClient) -> None:
        self.urls, self._client = collections.deque(urls), client
        self._busy: collections.Counter[str] = collections.Counter()
        self._shunned_until: dict[str, float] = collections.defaultdict(float)

    def _in_order(self) -> list[str]:
        self.urls.rotate()
        now = time.monotonic()
        return sorted(self.urls, key=lambda url: (self._shunned_until[url] > now, self._busy[url]))

    @contextlib.asynccontextmanager
    async def open(self, path: str, body: Json, headers: Headers) -> AsyncIterator[httpx.Response]:
        """A successful response, whose body is yet to be read."""
        for url in self._in_order():
            self._busy[url] += 1
            try:
                async with self._client.stream("POST", url + path, json=body, headers=headers) as response:
                    if response.is_error:
                        await response.aread()
                        raise StageFailed(response.status_code, _error_in(response))
                    yield response
                    return
            except httpx.TransportError as error:
                self._shunned_until[url] = time.monotonic() + SHUN_S
                # A server that got the request may have used up its handle.
                if not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    raise StageFailed(502, {"error": f"{url} failed: {error!r}"}) from error
            finally:
                self._busy[url] -= 1
        raise StageFailed(503, {"error": f"none of {', '.join(self.urls)} can be reached"})

    async def post(self, path: str, body: Json, headers: Headers) -> httpx.Response:
        async with self.open(path, body, headers) as response:
            await response.aread()
            return response


def _error_in(response: httpx.Response) -> Json:
    try:
        return response.json()
    except ValueError:
        return {"error": response.text}


class Pipeline:
    """One client's request, on its way through the stages."""

    def __init__(self, stages: list[Stage], body: Json, headers: Headers) -> None:
        self.first, *self.middle, self.last = stages
        self.body = body
        self.headers = {name: headers[name] for name in ("Authorization", "X-Request-Id") if name in headers}
        audio = body.get("audio")
        self.format = audio.get("format") if isinstance(audio, dict) else None

    async def finish(self, reply: Json) -> httpx.Response:
        """The audio that the later stages make of the first one's reply."""
        for stage in self.middle:
            reply = (await stage.post(RUN, {**reply, "output_mode": "intermediate"}, self.headers)).json()
        return await self.last.post(RUN, {**reply, "response_format": self.format}, self.headers)

    async def speech(self) -> Response:
        audio = await self.finish((await self.first.post(RUN, self.body, self.headers)).json())
        return Response(
            audio.content, headers={key: audio.headers[key] for key in ("Content-Type", "X-Request-Id")}
        )

    async def spoken(self, handle: Json | None) -> str:
        if handle is None:
            raise StageFailed(
                502, {"error": "the first stage gave no handle: its connector needs an address"}
            )
        return base64.b64encode((await self.finish({"kv_transfer_params": handle})).content).decode()

    def wants(self, modality: str) -> bool:
        return modality in (self.body.get("modalities") or [modality])

    async def chat(self) -> Response:
        if self.body.get("stream"):
            events = self.events()
            # So that a refusal by the first stage keeps its HTTP status.
            await anext(events)
            return StreamingResponse(events, media_type="text/event-stream")
        reply = (await self.first.post(CHAT, self.body, self.headers)).json()
        if self.wants("audio"):
            data = await self.spoken(reply.pop("kv_transfer_params", None))
            audio = {"id": f"audio-{uuid.uuid4().hex}", "data": data, "expires_at": 0, "transcript": ""}
            choice = {"index": 0, "message": {"role": "assistant", "audio": audio}, "finish_reason": "stop"}
            reply["choices"] = [*(reply["choices"] if self.wants("text") else ()), choice]
        return JSONResponse(reply)

    async def events(self) -> AsyncIterator[str]:
        """An empty event once the first stage answers, the text as it comes, and then all the audio."""
        async with self.first.open(CHAT, self.body, self.headers) as response:
            yield ""
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                chunk = json.loads(line.removeprefix("data: "))
                choice = (chunk.get("choices") or [{}])[0]
                reason = choice.pop("finish_reason", None) if self.wants("audio") else None
                handle = chunk.pop("kv_transfer_params", None)
                if choice:
                    choice.setdefault("finish_reason", None)
                if self.wants("text") or not choice:
                    yield _event(chunk)
                if reason:
                    yield _event(await self.audio_chunk(chunk, handle, reason))
        yield "data: [DONE]\n\n"

    async def audio_chunk(self, like: Json, handle: Json | None, reason: str) -> Json:
        try:
            delta = {"role": "assistant", "content": await self.spoken(handle)}
        except StageFailed as failure:
            return failure.body
        return {
            **like,
            "modality": "audio",
            "choices": [{"index": 0, "delta": delta, "finish_reason": reason}],
        }


def _event(chunk: Json) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


async def _with_one_retry(attempt: Attempt) -> Response:
    """A server that dies takes its payloads with it, so the request starts again from the first stage."""
    try:
        return await attempt()
    except StageFailed as failure:
        if failure.status not in (502, 503, 504):
            raise
    return await attempt()


async def _disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def make_app(urls_by_stage: list[list[str]], client: httpx.AsyncClient) -> FastAPI:
    stages = [Stage(urls, client) for urls in urls_by_stage]
    app = FastAPI(title="vllm-omni stage coordinator")
    app.exception_handler(StageFailed)(lambda _, failure: JSONResponse(failure.body, failure.status))

    async def serve(request: Request, attempt: Attempt) -> Response:
        """When the client leaves, so does the coordinator, and the stage aborts the request."""
        work = asyncio.ensure_future(_with_one_retry(attempt))
        watch = asyncio.ensure_future(_disconnected(request))
        done, pending = await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return work.result() if work in done else Response(status_code=499)

    @app.post(CHAT)
    async def chat(body: Json, request: Request) -> Response:
        return await serve(request, Pipeline(stages, body, request.headers).chat)

    @app.post("/v1/audio/speech")
    async def speech(body: Json, request: Request) -> Response:
        return await serve(request, Pipeline(stages, body, request.headers).speech)

    return app


def _urls(text: str) -> list[str]:
    return [(url if "://" in url else f"http://{url}").rstrip("/") for url in re.findall(r"[^\s,]+", text)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--stage",
        action="append",
        type=_urls,
        required=True,
        metavar="URL[,URL...]",
        help="once for each, in order",
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    if len(arguments.stage) < 2 or not all(arguments.stage):
        parser.error("a pipeline has two stages or more, each with a server")
    # A stage bounds its own wait for a payload, and generation takes as long as it takes.
    client = httpx.AsyncClient(
        timeout=httpx.Timeout(None, connect=2),
        # Servers close idle connections after 5 s.
        limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        trust_env=False,
    )
    uvicorn.run(make_app(arguments.stage, client), host=arguments.host, port=arguments.port)


if __name__ == "__main__":
    main()
