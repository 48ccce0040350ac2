"""Symptom: after a streaming-input session, another request gets wrong tokens from the prefix cache.

Cause: a session's next turn drops the last token of the turn before, and puts its own first token in that
place. If the dropped token filled a block, the block keeps the hash that was made with it. The prefix
cache, and any cache connector, then store the new KV under the old tokens' key.

Rule: a session keeps only the hashes of the blocks whose tokens it keeps.
"""

from collections.abc import Callable
from types import ModuleType

from kv_patches.engine.protocols import Request, Result, Scheduler
from kv_patches.runtime import VLLM, Hook, Patch, members, mentions, own_class, wrap
from kv_patches.scheduler import releases


def _start_turn(update: Callable[[Request], Result], scheduler: Scheduler, session: Request) -> Result:
    kept_tokens = min(session.num_computed_tokens, session.num_tokens - 1)
    if len(session.block_hashes) > kept_tokens // scheduler.kv_cache_manager.block_pool.hash_block_size:
        # The engine makes them again. From the middle, it would overlook all but the last image.
        session.block_hashes.clear()
    return update(session)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "_update_request_as_session", _start_turn)


_SEAMS = (
    "Scheduler._update_request_as_session(session, ...)",
    *members(releases.REQUEST, "block_hashes", "num_computed_tokens", "num_tokens", "update_block_hashes()"),
    f"{releases.MANAGER}.block_pool",
    f"{releases.POOL}.hash_block_size",
)

PATCH = Patch(
    name="scheduler.session-hashes",
    symptom="A streaming-input session leaves KV in the caches under the key of a token that it dropped",
    upstream=releases.links("issues", 49377, 49449),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.32"),
    not_needed={
        "this build drops a token's hash with the token": mentions(
            f"{releases.SCHEDULER}._update_request_as_session", "block_hashes"
        )
    },
    hooks=(Hook(releases.MODULE, _apply, _SEAMS),),
)
