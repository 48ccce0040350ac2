"""Has a prefill server cut a hybrid model's prompt before it looks in its prefix cache.

Symptom: the engine dies at `assert num_new_tokens > 0` when it gets a prompt for the second time.

Cause: the decode server computes the last token of such a prompt, so a connector drops it here. It does so
after the scheduler has found its cache hit, which may be all that is left.

Rule: the prompt is cut when the request arrives.
"""

from typing import Any

from kv_patches.engine.protocols import Request
from kv_patches.runtime import Inner, Message, Patch, Row, Sign, Target
from kv_patches.runtime.signs import ALWAYS

MESSAGES = (Message("assert num_new_tokens > 0", is_common=True),)
CAUSE = "The connector cut a hybrid model's prompt down to its hit in the prefix cache"


def row(
    connector: Target,
    half: Target,
    flag: str,
    cut: str,
    *patches: Patch | str,
    when: Sign = ALWAYS,
    even_if_it_loads: bool = False,
) -> Row:
    """Cuts a prompt on arrival, by the scheduler half's method `cut`, if its `flag` is set.

    The row goes below those of the hand-off check, which hide a hand-off that is refused.
    """

    def on_new_request(inner: Inner[None], connector: Any, request: Request) -> None:
        half, params = connector.connector_scheduler, request.kv_transfer_params
        hands_off = (
            isinstance(params, dict)
            and params.get("do_remote_decode")
            and (even_if_it_loads or not params.get("do_remote_prefill"))
        )
        if hands_off and getattr(half, flag):
            # The connector notes that it has cut a prompt, and does not do it again.
            getattr(half, cut)(request)
        inner(request)

    uses = ("connector_scheduler", half.seam(flag), half.seam(f"{cut}(request)"))
    return connector.each("on_new_request(request)", on_new_request, *patches, uses=uses, when=when)
