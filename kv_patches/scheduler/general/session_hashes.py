"""Symptom: after a streaming-input session, another request gets wrong tokens from the prefix cache.

Cause: a session's next turn drops the last token of the turn before, and puts its own first token in that
place. If the dropped token filled a block, the block keeps the hash that was made with it. The prefix
cache, and any cache connector, then store the new KV under the old tokens' key.

Rule: a session keeps only the hashes of the blocks whose tokens it keeps.
"""

from kv_patches.engine.addresses import MANAGER, POOL, REQUEST, SCHEDULER, links
from kv_patches.engine.protocols import Request, Result, Scheduler
from kv_patches.runtime import VLLM, Inner, Patch, members, mentions


def start_turn(update: Inner[Result], scheduler: Scheduler, session: Request) -> Result:
    hashes, kept_tokens = len(session.block_hashes), min(session.num_computed_tokens, session.num_tokens - 1)
    result = update(session)
    # vllm-omni's scheduler can lower the count in that call.
    kept_tokens = min(kept_tokens, session.num_computed_tokens)
    if hashes > kept_tokens // scheduler.kv_cache_manager.block_pool.hash_block_size:
        session.block_hashes.clear()  # From the middle, the engine would overlook all but the last image.
        session.update_block_hashes()
    return result


SEAMS = (
    *members(REQUEST, "block_hashes", "num_computed_tokens", "num_tokens", "update_block_hashes()"),
    f"{MANAGER}.block_pool",
    f"{POOL}.hash_block_size",
)

PATCH = Patch(
    name="scheduler.session-hashes",
    symptom="A streaming-input session leaves KV in the caches under the key of a token that it dropped",
    upstream=links("issues", 49377, 49449),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.32"),
    not_needed={
        "this build drops a token's hash with the token": mentions(
            f"{SCHEDULER}._update_request_as_session", "block_hashes"
        )
    },
)
