"""The HTTP side of a standalone stage: `POST /v1/stage/run`, and refusals on the routes it cannot serve."""

import re
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic_core
from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import JSONResponse, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute, Route, WebSocketRoute
from vllm.v1.engine.exceptions import EngineDeadError
from vllm_omni.config.endpoint_policy import build_rejection_handler
from vllm_omni.entrypoints.openai import api_server

from kv_patches.omni.standalone import bodies, codes, releases
from kv_patches.omni.standalone.bodies import REQUEST_ID, DownstreamRequest, EntryRequest, StageError
from kv_patches.omni.standalone.engine import Standalone
from kv_patches.omni.standalone.run import RunHandler
from kv_patches.omni.standalone.stage import Stage
from kv_patches.runtime import logger

RUN = "/v1/stage/run"
SPEECH = "/v1/audio/speech"
MAX_BODY_BYTES = 32 * 1024**2

_TEXT_ROUTES = (
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/inference/v1/generate",
    "/generative_scoring",
    "/invocations",
)
_MEDIA_ROUTES = (
    SPEECH,
    "/v1/audio/speech/batch",
    "/v1/audio/generate",
    "/v1/audio/voices",
    "/v1/images/generations",
    "/v1/images/edits",
    "/v1/videos",
    "/v1/videos/sync",
)


def add(app: FastAPI, standalone: Standalone) -> None:
    stage = standalone.stage
    handler = RunHandler(standalone, app.state.engine_client, app.state.openai_serving_speech)
    _add_run(app, handler, RUN)
    if stage.id == 0 and stage.following is None:
        return
    _refuse(app, stage, _MEDIA_ROUTES if stage.chats else (*_MEDIA_ROUTES, *_TEXT_ROUTES))
    if stage.id == 0 and stage.sends:
        _add_run(app, handler, SPEECH)


def _replace(app: FastAPI, path: str, routes: list[BaseRoute]) -> None:
    def replaced(route: BaseRoute) -> bool:
        return isinstance(route, Route) and route.path == path and "POST" in (route.methods or ())

    app.router.routes[:] = [*routes, *(route for route in app.router.routes if not replaced(route))]


def _refuse(app: FastAPI, stage: Stage, paths: tuple[str, ...]) -> None:
    def reason(path: str) -> str:
        return f"This server runs {stage} of its pipeline alone, so it cannot serve {path}. Use POST {RUN}."

    async def close(socket: WebSocket) -> None:
        await socket.accept()
        await socket.send_json({"type": "error", "message": reason(socket.url.path)})
        await socket.close(1008)

    for path in paths:
        _replace(app, path, [Route(path, build_rejection_handler(reason(path)), methods=["POST"])])
    app.router.routes[:] = [
        WebSocketRoute(route.path, close) if isinstance(route, WebSocketRoute) else route
        for route in app.router.routes
    ]


def _add_run(app: FastAPI, handler: RunHandler, path: str) -> None:
    @api_server.with_cancellation
    @api_server.load_aware_call
    async def until_disconnect(work: Callable[[], Awaitable[Response]], raw_request: Request) -> Response:
        return await work()

    async def run_stage(raw_request: Request) -> Response:
        request_id = _valid_id(raw_request.headers.get("X-Request-Id")) or f"stage-{uuid.uuid4().hex}"
        try:
            data = await _read(raw_request)
            request_id = _valid_id(data.get("request_id")) or request_id
            work = _checked(handler, data, request_id)
            response = await until_disconnect(work, raw_request) or Response(status_code=499)
        except Exception as error:
            status, message = _explain(error, request_id)
            response = JSONResponse({"error": message, "request_id": request_id}, status)
        response.headers["X-Request-Id"] = request_id
        return response

    def documented(body: EntryRequest | DownstreamRequest) -> None:
        """Runs this server's stage on a speech request, or on the previous stage's reply."""

    # FastAPI would parse a declared body of any size. So one route serves, and one behind it has the schemas.
    errors = {status: {"model": bodies.ErrorReply} for status in (400, 403, 413, 504)}
    responses: dict[Any, Any] = {
        200: {"model": bodies.IntermediateReply, "content": {"audio/*": {}}},
        **errors,
    }
    schemas = APIRoute(path, documented, methods=["POST"], name="run_stage", responses=responses)
    _replace(app, path, [Route(path, run_stage, methods=["POST"]), schemas])


def _valid_id(value: object) -> str | None:
    return value if isinstance(value, str) and re.fullmatch(REQUEST_ID, value) else None


async def _read(request: Request) -> dict[str, Any]:
    oversized = StageError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise oversized
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise oversized
    # Parsing holds up every other request, so a body that must fail is not parsed.
    if body.count(b",") > codes.MAX_CODES + 65536:
        raise StageError(400, codes.TOO_MANY)
    try:
        data = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise StageError(400, f"the body is not JSON: {error}") from error
    if not isinstance(data, dict):
        raise StageError(400, "the body must be a JSON object")
    return data


def _checked(handler: RunHandler, data: dict[str, Any], request_id: str) -> Callable[[], Awaitable[Response]]:
    if handler.stage.id > 0:
        downstream = DownstreamRequest.model_validate(data)
        return lambda: handler.downstream(downstream, request_id)
    if any(data.get(name) is not None for name in ("stage_output", "kv_transfer_params")):
        raise StageError(
            400, f"{handler.stage} is the first: it takes a speech request, not a stage's output"
        )
    entry = EntryRequest.model_validate(data)
    return lambda: handler.entry(entry, request_id)


def _explain(error: Exception, request_id: str) -> tuple[int, str]:
    if isinstance(error, StageError):
        return error.status, str(error)
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        field, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        return 400, f"{field}: {problem}" if field else problem
    if status := 400 if isinstance(error, ClientDisconnect) else releases.refusal_status(error):
        return status, str(error)
    logger.exception("kv-patches: request %r failed", request_id)
    return (503 if isinstance(error, EngineDeadError) else 500), f"{type(error).__name__}: {error}"
