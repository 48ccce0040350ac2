"""What the check of a hand-off wraps. Each connector's adapter places these rows."""

from collections.abc import Callable, Sequence
from typing import Any

from kv_patches.runtime import VLLM, Inner, Patch, Row, Sign, Target, defines, release
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler import releases
from kv_patches.transfer.handoff import block_copies, gate, prompts
from kv_patches.transfer.handoff.gate import Gate


def _add_copier(inner: Inner[None], connector: Any, *args: Any, **kwargs: Any) -> None:
    inner(*args, **kwargs)
    layout = args[2] if len(args) > 2 else kwargs.get("kv_cache_config")
    if connector.connector_scheduler is None and layout is not None:
        block_copies.BlockCopier(connector, layout)


def _guard_requests(_: object) -> None:
    gate._guard_requests()


def gate_rows(
    connector: Target, rule: Callable[[Any], Gate | None], *patches: Patch | str, uses: Sequence[str] = ()
) -> tuple[Row, ...]:
    """Puts the gate that `rule` makes in front of each connector of that class that a scheduler builds."""

    def gated(seam: str, method: Callable[..., object], when: Sign = ALWAYS) -> Row:
        return connector.each(seam, method, *patches, rule=rule, only_if=gate.is_gated, when=when)

    groups = "request_finished_all_groups(request, block_ids)"
    return (
        gated(
            "on_new_request(request)",
            Gate.on_new_request,
            defines(f"{releases.CONNECTOR}.on_new_request") | release(VLLM, ">=0.22"),
        ),
        gated("get_num_new_matched_tokens(request, num_computed_tokens)", Gate.match),
        gated("update_state_after_alloc(request, blocks, num_external_tokens)", Gate.on_alloc),
        gated("request_finished(request, block_ids)", Gate.on_finish),
        gated(groups, Gate.on_finish, defines(f"{connector.address}.request_finished_all_groups")),
        connector.wrap(
            "__init__(vllm_config, role, kv_cache_config)", _add_copier, *patches, uses=block_copies.SEAMS
        ),
        connector.imported(_guard_requests, *patches, uses=("connector_scheduler", *prompts.SEAMS, *uses)),
        *(
            Target(hook.module, hook.when).imported(hook.apply, *patches, uses=hook.seams)
            for hook in gate.SHARED_HOOKS
        ),
    )
