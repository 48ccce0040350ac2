"""The reference coordinator against scripted stages, and its script against scripted commands."""

import asyncio
import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[4] / "examples/omni_stages"


def speak(stages, answer):
    """The coordinator's reply to one speech request, and what each stage was sent."""
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("fastapi")
    sent = []

    def stage(request):
        sent.append((request.url.host, json.loads(request.content)))
        return answer(httpx, request.url.host, len(sent))

    async def post():
        client = httpx.AsyncClient(transport=httpx.MockTransport(stage))
        urls = [[f"http://{host}" for host in hosts] for hosts in stages]
        app = runpy.run_path(str(EXAMPLE / "coordinator.py"))["make_app"](urls, client)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://front") as front:
            return await front.post("/v1/audio/speech", json={"input": "hello"})

    return asyncio.run(post()), sent


def healthy(httpx, host, _):
    if host == "vocoder":
        return httpx.Response(
            200, content=b"audio", headers={"Content-Type": "audio/wav", "X-Request-Id": "a"}
        )
    return httpx.Response(200, json={"kv_transfer_params": host})


def test_each_stage_gets_the_reply_of_the_one_before():
    reply, sent = speak([["thinker"], ["talker"], ["vocoder"]], healthy)
    assert reply.content == b"audio"
    assert sent == [
        ("thinker", {"input": "hello"}),
        ("talker", {"kv_transfer_params": "thinker", "output_mode": "intermediate"}),
        ("vocoder", {"kv_transfer_params": "talker", "response_format": None}),
    ]


def test_a_request_whose_sender_died_starts_again_on_another():
    def answer(httpx, host, count):
        return (
            httpx.Response(504, json={"error": "no payload"}) if count == 2 else healthy(httpx, host, count)
        )

    reply, sent = speak([["a", "b"], ["vocoder"]], answer)
    assert reply.content == b"audio"
    assert [host for host, _ in sent] == ["b", "vocoder", "a", "vocoder"]


def test_a_stage_with_no_server_left_is_named():
    def answer(httpx, host, count):
        raise httpx.ConnectError("refused")

    reply, _ = speak([["thinker"], ["vocoder"]], answer)
    assert (reply.status_code, reply.json()) == (503, {"error": "none of http://thinker can be reached"})


def start(folder, *arguments, vllm="exec sleep 30"):
    scripts = {
        "vllm": f'echo "$CUDA_VISIBLE_DEVICES $CONNECTOR_PORT $*"; touch "{folder}/$CONNECTOR_PORT"; {vllm}',
        "curl": f'test -e "{folder}/8103" -a -e "{folder}/8102" -a -e "{folder}/8101"',
        "python": 'shift; echo "coordinator $*"',
    }
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    env = {"PATH": f"{folder}{os.pathsep}{os.defpath}"}
    return subprocess.run(
        [EXAMPLE / "start.sh", *arguments], env=env, capture_output=True, text=True, timeout=20
    )


def test_the_script_gives_each_server_its_own_ports_and_device_and_stops_them_all(tmp_path):
    lines = sorted(start(tmp_path, "m", "d.yaml", "2", "1", "--", "--flag").stdout.splitlines())
    serve = "serve m --omni --deploy-config d.yaml --standalone --stage-id"
    assert lines == [
        f"0 8101 {serve} 0 --host 127.0.0.1 --port 8001 --flag",
        f"1 8102 {serve} 0 --host 127.0.0.1 --port 8002 --flag",
        f"2 8103 {serve} 1 --host 127.0.0.1 --port 8003 --flag",
        "coordinator --port 8000 --stage http://127.0.0.1:8001 http://127.0.0.1:8002 --stage http://127.0.0.1:8003",
    ]


def test_the_script_fails_when_a_server_does(tmp_path):
    result = start(tmp_path, "m", "d.yaml", "1", "1", vllm="exit 1")
    assert (result.returncode, result.stderr) == (1, "a server ended during start-up\n")
