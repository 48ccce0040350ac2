"""Keeps `ExampleHiddenStatesConnector` alive when a request ends before its first step.

Symptom: the engine dies with a `KeyError` when a client leaves while its request is queued.

Cause: the connector names a request's file in the request's first step, and takes that name at its end.

Rule, as in vLLM 0.31: a request that has no file saves nothing.
"""

import ast
from typing import Any

from kv_patches.engine.addresses import CONNECTORS
from kv_patches.engine.protocols import Request, SaveAnswer
from kv_patches.runtime import VLLM, Inner, Patch, Sign, Target
from kv_patches.runtime.build import Build

CONNECTOR = Target(f"{CONNECTORS}.example_hidden_states_connector:ExampleHiddenStatesConnector")
_FINISH = CONNECTOR.seam("request_finished")


def save_nothing_unnamed(inner: Inner[SaveAnswer], connector: Any, request: Request) -> SaveAnswer:
    return inner(request) if request.request_id in connector._request_filenames else (False, None)


def _has_default(build: Build) -> bool:
    method = build.source.find(_FINISH)
    return method is not None and "_request_filenames.pop(req_id, None)" in ast.unparse(method)


PATCH = Patch(
    name="worker.hidden-states-aborts",
    symptom="With ExampleHiddenStatesConnector, a client that leaves while it is queued kills the engine",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.24,<0.31"),
    not_needed={"its connector expects a request without a file": Sign(_has_default, (_FINISH,))},
    # The workers report a save even for such a request, and the stock scheduler dies of that.
    needs=("worker.block-ownership",),
    connector="ExampleHiddenStatesConnector",
    messages=("filename = self._request_filenames.pop(req_id)",),
    cause="A request was aborted before the connector had named its file",
)
