"""The layouts that real bytes go through."""

from itertools import product

from kv_patches.dcp.layout import Layout
from kv_patches.verify.harness.dcp.caches import ONE_CACHE_GROUP, Model

MLA, SPARSE, MLA_MAMBA = Model(), Model(indexer=True), Model(state=True)
GQA, GQA_MAMBA = Model(heads=2), Model(heads=2, state=True)


def side(tp=1, dcp=1, pp=1, pcp=1, block_size=8):
    return Layout(tp, dcp, pp, pcp, block_size)


def release_can_run(model, *sides):
    """0.18's connector knows neither Mamba state, nor kernel blocks, nor gaps between rows."""
    is_plain = not (model.state or model.padded) and all(
        each.block_size == model.kernel_size for each in sides
    )
    return is_plain or not ONE_CACHE_GROUP


def runnable(cases):
    return [case for case in cases if release_can_run(*case)]


def dcp_sizes(model, tp):
    if model.indexer and not ONE_CACHE_GROUP:
        return sorted({1, tp})
    return [dcp for dcp in (1, 2, 4, 8) if max(1, tp // (model.heads or 1)) % dcp == 0]


def grid(tps, pps=(1, 2)):
    """Every layout of the five models with these TP sizes."""
    return [
        (model, side(prefill_tp, prefill_dcp, pp), side(decode_tp, decode_dcp))
        for model in (MLA, SPARSE, MLA_MAMBA, GQA, GQA_MAMBA)
        for prefill_tp, decode_tp, pp in product(tps, tps, pps)
        if prefill_tp >= decode_tp and release_can_run(model)
        for prefill_dcp, decode_dcp in product(dcp_sizes(model, prefill_tp), dcp_sizes(model, decode_tp))
    ]


def name(value):
    if isinstance(value, Layout) and value.block_size != 8:
        return f"{value}/B{value.block_size}"
    return str(value).replace(" ", "") if isinstance(value, Layout | Model) else None
