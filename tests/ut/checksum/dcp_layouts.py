"""Sums the caches of vllm-ascend's ranks after a real transfer. As a script, it prints the verdicts."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from kv_patches.verify.harness import host

MARK, TOKENS = "verdicts: ", 75


class Kernel:
    """The GQA backend's. vllm-ascend's MLA backend has none that could be asked."""

    def do_kv_cache_update(self, layer, key, value, cache, slots):
        for tensor, rows in zip(cache, (key, value), strict=True):
            tensor.flatten(0, 1)[slots] = rows


def summed(deployment, server, tokens):
    """What a scheduler would ask for, and the ranks' answers."""
    from kv_patches.engine.added_fields import CHECKSUM_ORDERS
    from kv_patches.transfer.checksum import releases
    from kv_patches.transfer.checksum.messages import SummedBlocks
    from kv_patches.verify.harness.dcp.servers import engine

    model, side = deployment.model, server.ranks[0].caches.side
    tables, answers = deployment.tables(server, tokens, "random"), []
    extents = [SummedBlocks(0, side.block_size * side.dcp, 0, 0), SummedBlocks(1, tokens, 0, 0)][
        : len(tables)
    ]
    order = (0, "a", tokens, [(*each[:3], table) for each, table in zip(extents, tables, strict=True)])
    for index, rank in enumerate(server.ranks):
        config, caches = rank.worker.vllm_config, rank.caches
        layer = SimpleNamespace(impl=Kernel() if model.heads else None, head_size=2, head_size_v=2)
        config.compilation_config = SimpleNamespace(
            static_forward_context=dict.fromkeys(caches.tensors, layer)
        )
        config.model_config.dtype, config.model_config.use_mla = torch.int32, not model.heads
        config.additional_config = {}
        in_tp, in_dcp = (caches.tp_rank, side.tp), (caches.dcp_rank, side.dcp)
        place = releases.Place(index, caches.pp_rank, *in_tp, 0, *in_dcp, side.block_size)
        metadata = engine.MooncakeConnectorMetadata()
        vars(metadata)[CHECKSUM_ORDERS] = [order], [], {}
        with mock.patch.object(releases, "place", lambda config, place=place: place):
            rank.connector.bind_connector_metadata(metadata)
            [found] = rank.connector.get_block_ids_with_load_errors()
        answers.append(found.read()[0, "a"])
    return answers, extents, tokens, side.dcp


def outcome(model, prefill, decode):
    """Whether the transfer left wrong KV with no error, and the verdict or the reason for none."""
    from kv_patches.transfer.checksum import verdicts
    from kv_patches.verify.harness.dcp.deployment import deploy

    with deploy(model, prefill, decode) as deployment:
        audit = deployment.transfer(TOKENS)
        is_silent = not audit.refused and not any(
            "crash" in each or "for ever" in each for each in audit.problems
        )
        if not is_silent:
            return False, "failed"
        tokens = TOKENS - model.state
        offer = verdicts.offer(*summed(deployment, deployment.prefill, tokens), has_gone_on=False)
        verdict = verdicts.judge(offer, *summed(deployment, deployment.decode, tokens))
    return any("wrong KV" in each for each in audit.problems), (verdict.reason or verdict.result).value


def outcomes(tps):
    from tests.ut.dcp.layouts import grid

    return {"{}, {} to {}".format(*layout): outcome(*layout) for layout in grid(tps)}


if __name__ == "__main__":
    host.prepare()
    print(MARK + json.dumps(outcomes(json.loads(sys.argv[1]))))
