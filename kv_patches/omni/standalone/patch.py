"""`vllm serve MODEL --omni --standalone --stage-id N` runs one stage of a pipeline as a server.

Symptom: the stages of a speech or omni model cannot be scaled apart, since one orchestrator
starts them all.

Rule: an ordinary server gets two flags and nothing else. The API server is patched when
`--standalone` is given. A scheduler or a model runner is patched,
as an instance, when its config says that it belongs to a standalone stage. No build is kept
from starting: where the seams differ, the patch is unsupported, and only refuses `--standalone`.

    flags, seams       the command line, and whether this build can honour it
    stage, engine      one stage's config, and the engine that runs it
    configs, releases  what differs between releases
    routes, run, chat  HTTP; `bodies`, `codes` and `senders` check what comes in
    handoff            what the next stage needs: codes or a handle
    scheduler, worker  the engine's side of a handle; `fetcher` and `outbox` move the payloads
    signatures         a handle is what the previous stage made
    vocoder            codes that the model cannot decode
"""

import ast
import functools
from collections.abc import Callable
from types import ModuleType

from kv_patches.omni.standalone import flags, scheduler, seams, vocoder, worker
from kv_patches.runtime import OMNI, Hook, Patch, Sign, activity
from kv_patches.runtime.build import Build


def _hook(module: str, apply: Callable[[ModuleType], None]) -> Hook:
    return Hook(module, apply, seams.HOOKS[module])


def _has_own_flags(build: Build) -> bool:
    """Whether the build has these flags already. Adding one twice would stop every server."""
    command = build.source.find(seams.COMMAND)
    return command is not None and any(
        isinstance(node, ast.Constant) and node.value in (flags.STANDALONE, flags.ALLOWED_SENDERS)
        for node in ast.walk(command)
    )


PATCH = Patch(
    name="omni.standalone",
    symptom="A pipeline's stages cannot run as separate servers, so they cannot be scaled apart",
    upstream=(
        "https://github.com/vllm-project/vllm-omni/pull/6883",
        "https://github.com/vllm-project/vllm-omni/pull/6893",
    ),
    engine=OMNI,
    offered="",
    tested=OMNI.tested(">=0.26"),
    not_needed={"this build has standalone stages of its own": Sign(_has_own_flags)},
    hooks=(
        _hook(seams.COMMAND, flags.apply),
        _hook(seams.AR_SCHEDULER, functools.partial(scheduler.apply, "OmniARScheduler")),
        _hook(seams.GENERATION_SCHEDULER, functools.partial(scheduler.apply, "OmniGenerationScheduler")),
        _hook(seams.RUNNER, worker.apply),
        *(
            _hook(module, functools.partial(vocoder.apply, name))
            for module, name in seams.VOCODER_RUNNERS.items()
        ),
    ),
    unsupported={
        "this build's seams differ from 0.26 to 0.32; `--standalone` is refused with the details": Sign(
            lambda build: seams.refusal(build) is not None, seams.OPTIONAL
        )
    },
    fallback=(_hook(seams.COMMAND, flags.apply),),
    messages=("error: unrecognized arguments: --standalone",),
    cause="The stock command has no such flag",
    active_if=activity.when_marked,
)
