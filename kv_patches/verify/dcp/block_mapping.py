"""Real bytes go through the connector in four DCP layouts."""

from kv_patches.dcp.layout import Layout
from kv_patches.verify.harness.dcp.caches import ONE_CACHE_GROUP, Model
from kv_patches.verify.harness.dcp.deployment import require_right


def reproduce() -> str:
    plain, sharded = Layout(tp=2, block_size=8), Layout(tp=2, dcp=2, block_size=8)
    require_right(
        (Model(), sharded._replace(pp=2), sharded),
        (Model(state=not ONE_CACHE_GROUP), sharded, plain),
        (Model(), plain, sharded),
        (Model(indexer=True), sharded, plain._replace(tp=1)),
    )
    return "in 4 layouts, every byte arrives once and every prefill rank is released after its last reader"
