"""An OpenAI-compatible front for one prefill and one decode server that are joined by Mooncake.

Each request goes to both at once, under one transfer id. The prefill server computes the prompt,
the decode server pulls its KV, and the client gets the decode server's answer.
"""

import argparse
import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

import httpx
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse


def make_app(prefill: str, decode: str, bootstrap: str) -> FastAPI:
    client = httpx.AsyncClient(timeout=httpx.Timeout(600, connect=5), trust_env=False)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(httpx.HTTPError)
    async def unreachable(request: Request, error: httpx.HTTPError) -> Response:
        return JSONResponse({"error": f"{error.request.url} did not answer: {error!r}"}, 502)

    @app.get("/health")
    async def health() -> None:
        for server in (prefill, decode):
            (await client.get(f"{server}/health")).raise_for_status()

    @app.get("/v1/models")
    async def models() -> Any:
        return (await client.get(f"{decode}/v1/models")).json()

    @app.post("/v1/completions")
    @app.post("/v1/chat/completions")
    async def complete(request: Request, body: dict[str, Any]) -> Response:
        prompts = body.get("prompt")
        several = isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int)
        if several or body.get("n") not in (None, 1):
            return JSONResponse({"error": "A transfer carries one sequence: send one prompt, with n=1."}, 400)
        transfer = {"transfer_id": uuid.uuid4().hex}
        # Asked each time, since a prefill server has a new id after a restart.
        engine_id = (await client.get(f"{bootstrap}/query")).raise_for_status().json()["0"]["engine_id"]
        pull = {"do_remote_prefill": True, "remote_bootstrap_addr": bootstrap, "remote_engine_id": engine_id}

        lengths = ("max_completion_tokens", "min_tokens", "stream_options")
        first = {name: value for name, value in body.items() if name not in lengths}
        first |= {
            "max_tokens": 1,
            "stream": False,
            "kv_transfer_params": {**transfer, "do_remote_decode": True},
        }
        rest = client.build_request(
            "POST", decode + request.url.path, json={**body, "kv_transfer_params": transfer | pull}
        )
        decoding = asyncio.create_task(client.send(rest, stream=True))
        try:
            prefilled = await client.post(prefill + request.url.path, json=first)
        except httpx.HTTPError:
            await abandon(decoding)
            raise
        if prefilled.is_error:
            await abandon(decoding)
            return Response(prefilled.content, prefilled.status_code, media_type="application/json")
        answer = await decoding
        return StreamingResponse(relay(answer), answer.status_code, media_type=answer.headers["content-type"])

    return app


async def relay(answer: httpx.Response) -> AsyncIterator[bytes]:
    async with contextlib.aclosing(answer):
        async for chunk in answer.aiter_bytes():
            yield chunk


async def abandon(decoding: "asyncio.Task[httpx.Response]") -> None:
    """Hanging up aborts the decode server's request, which would wait for KV that never comes."""
    decoding.cancel()
    with contextlib.suppress(asyncio.CancelledError, httpx.HTTPError):
        await (await decoding).aclose()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    for name in ("--prefill", "--decode", "--bootstrap"):
        parser.add_argument(name, required=True, metavar="URL")
    options = parser.parse_args()
    app = make_app(options.prefill, options.decode, options.bootstrap)
    uvicorn.run(app, host="127.0.0.1", port=options.port)
