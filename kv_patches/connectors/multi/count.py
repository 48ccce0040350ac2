"""Makes `MultiConnector` expect as many reports as its children do.

Symptom: behind `MultiConnector`, transfers of a connector that reports from only some ranks never
finish. Loads hang and saved requests keep their blocks.

Cause: `MultiConnector.get_finished_count` ignores its children, so every rank is awaited.

Rule: the children's count, if they agree. A child without one reports from every rank, and then
every rank is awaited, since a lower count would free blocks under that child's transfer.
"""

from kv_patches.connectors.multi.protocols import MultiConnector
from kv_patches.engine.addresses import MULTI_CONNECTOR
from kv_patches.runtime import VLLM, Inner, Patch, logger, mentions


def childrens_count(inner: Inner[int | None], connector: MultiConnector) -> int | None:
    if count := inner():
        return count
    children = [(type(child).__name__, child.get_finished_count()) for child in connector._connectors]
    counts = {count or None for _, count in children}
    if len(counts) <= 1:
        return next(iter(counts), None)
    listed = ", ".join(f"{name}: {count or 'all'}" for name, count in children)
    if None not in counts:
        raise ValueError(
            f"MultiConnector children returned incompatible finished counts ({listed}). "
            "Combine only connectors that report a transfer from the same number of ranks."
        )
    logger.warning(
        "kv-patches: MultiConnector's children report from different numbers of ranks (%s). "
        "Every rank is awaited, so a transfer that fewer ranks report will not finish.",
        listed,
    )
    return None


PATCH = Patch(
    name="worker.multi-connector-count",
    symptom="Behind MultiConnector, transfers never finish if the connectors report from only some ranks",
    upstream=("https://github.com/vllm-project/vllm/issues/33400",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.29"),
    not_needed={
        "MultiConnector asks its children": mentions(f"{MULTI_CONNECTOR}.get_finished_count", "_connectors")
    },
    connector="MultiConnector",
)
