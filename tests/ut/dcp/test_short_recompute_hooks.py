"""Only vllm-ascend 0.27.1 needs all rules of `dcp.short-recompute`, so they are put on 0.26 here."""

import contextlib
import importlib
import inspect

import pytest

pytest.importorskip("vllm_ascend")

from vllm_ascend.attention import utils

from kv_patches.connectors.ascend_mooncake import adapter, releases, short_recompute
from kv_patches.runtime import wrap
from kv_patches.verify.harness.dcp.builders import BUILDERS, LAST_TOKEN, LONG, WHOLE_PROMPT, count_decodes
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.skipif(before("0.26") or not before("0.27"), reason="this is for vllm-ascend 0.26")


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_builder_splits_by_its_own_config_where_there_is_no_current_one(builder, monkeypatch):
    # With this, the question has no config to fall back on, as in 0.27.1.
    monkeypatch.setattr("vllm.config.get_current_vllm_config", lambda: None)
    # The one rule that 0.26 has is put on again below, in its place among the others.
    manager = importlib.import_module("vllm_ascend.worker.dcp_utils").DCPManager
    monkeypatch.setattr(manager, releases.CLASSIFY, inspect.unwrap(vars(manager)[releases.CLASSIFY]))
    step = [LAST_TOKEN, LAST_TOKEN, LONG]
    assert count_decodes(builder, step).builder == 0
    with contextlib.ExitStack() as wrappers:
        # The first row on a method is the outermost.
        for row in reversed(adapter.ROWS):
            if (
                row.function
                and short_recompute.PATCH.name in row.patches
                and row.target.address != releases.PCP_MANAGER
            ):
                owner = row.target.resolve(importlib.import_module(row.target.address.partition(":")[0]))
                wrappers.enter_context(wrap(owner, row.methods[0], row.function))
        assert count_decodes(builder, step) == (2, 2)
        assert count_decodes(builder, step, role="kv_producer") == (0, 0)
        assert count_decodes(builder, [WHOLE_PROMPT]) == ((1, 1) if builder == "MLA" else (0, 0))
        assert not utils.is_pd_decode_recompute_scheduler_enabled()
