"""Pairs with `MooncakeConnectorV1` whose sides shard KV in different ways, stock beside patched."""

import pytest

from tests.e2e.ascend.layouts import (
    DCP2,
    PROMPTS,
    TP1,
    TP2,
    Outcome,
    assert_loads_and_answers_rightly,
    outcome,
)
from tests.e2e.ascend.servers import RELEASE, Layout, case
from tests.e2e.checks import explained

LAYOUTS = [
    case("gqa", TP2, TP1),
    case("gqa", Layout(tp=4, dcp=2), TP1),
    case("gqa1", DCP2, TP2),
    case("gqa1", TP2, DCP2),
    case("gqa1", DCP2, DCP2),
    case("mla", DCP2, TP1),
    case("mla", TP2, DCP2),
    case("mla", DCP2, DCP2),
]
# What a stock pair does, where that is not right.
ON_STOCK = {
    "gqa1-tp2-tp2dcp2": {(0, 23): Outcome.DIES, (0, 26): Outcome.DIES},
    "mla-tp2-tp2dcp2": {(0, 26): Outcome.DIES},
}


@pytest.mark.parametrize(("name", "prefill", "decode"), LAYOUTS)
def test_a_patched_pair_equals_a_single_server(name, prefill, decode, pair_of, expected):
    assert_loads_and_answers_rightly(pair_of(name, prefill, decode), expected(PROMPTS, model=name))


@pytest.mark.parametrize(("name", "prefill", "decode"), LAYOUTS)
def test_a_stock_pair_has_its_known_outcome(name, prefill, decode, pair_of, expected):
    pair = pair_of(name, prefill, decode, patches="0")
    found = outcome(pair, expected(PROMPTS, model=name))
    if found is Outcome.DIES:
        assert "dcp.block-mapping" in explained(pair.decode)
    assert found == ON_STOCK.get(f"{name}-{prefill}-{decode}", {}).get(RELEASE, Outcome.RIGHT)
