"""Only vllm-ascend 0.27.1 needs `dcp.short-recompute`, so its rules are put on the release before it here."""

import contextlib
import importlib

import pytest

pytest.importorskip("vllm_ascend")

from vllm_ascend.attention import utils

from kv_patches.connectors.ascend_mooncake import adapter, short_recompute
from kv_patches.runtime import wrap
from kv_patches.verify.harness.dcp.builders import BUILDERS, count_decodes
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.skipif(before("0.26") or not before("0.27"), reason="this is for vllm-ascend 0.26")


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_builder_splits_by_its_own_config_where_there_is_no_current_one(builder, monkeypatch):
    # With this, the question has no config to fall back on, as in 0.27.1.
    monkeypatch.setattr("vllm.config.get_current_vllm_config", lambda: None)
    assert count_decodes(builder, [1, 1, 5]) == 0
    with contextlib.ExitStack() as wrappers:
        for row in adapter.ROWS:
            if row.function and short_recompute.PATCH.name in row.patches:
                owner = row.target.resolve(importlib.import_module(row.target.address.partition(":")[0]))
                wrappers.enter_context(wrap(owner, row.methods[0], row.function))
        assert count_decodes(builder, [1, 1, 5]) == 2
        assert count_decodes(builder, [1, 1, 5], role="kv_producer") == 0
        assert not utils.is_pd_decode_recompute_scheduler_enabled()
