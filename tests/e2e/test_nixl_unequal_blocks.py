"""Real NIXL servers, from blocks of 32 to blocks of 64. The CPU backend packs each block in its own order."""

import pytest

pytest.importorskip("nixl")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import NixlPair, NixlServer, ask_all
from tests.e2e.server import FORK, running

STOCK, PATCHED = "0", "1"


@pytest.fixture(scope="module")
def servers(model, device, logs):
    def server(role, size, patches):
        options = {"patches": patches, "device": device, "env": FORK, "on_failure": "recompute"}
        return NixlServer(
            model, role, "--block-size", size, log=logs / f"blocks-{role}-{size}-{patches}", **options
        )

    prefills = {patches: server("kv_producer", 32, patches) for patches in (STOCK, PATCHED)}
    decodes = {size: server("kv_consumer", size, PATCHED) for size in (32, 64)}
    with running(*prefills.values(), *decodes.values()):
        yield prefills, decodes


@pytest.mark.parametrize("patches", [STOCK, PATCHED], ids=["stock prefill", "patched prefill"])
@pytest.mark.parametrize("size", [32, 64])
def test_every_answer_is_right_and_equal_blocks_are_loaded(servers, expected, device, size, patches):
    pair, seed = NixlPair(servers[0][patches], servers[1][size]), 70 + 2 * size + int(patches)
    # The number of a short prompt's blocks does not show their size.
    prompts = [*tiny_model.prompts(6, 100, 300, seed=seed), *tiny_model.prompts(1, 20, 20, seed=seed + 2)]
    so_far = checks.loaded_tokens(pair.decode)
    checks.assert_right(ask_all(pair.complete, prompts), expected(prompts))
    checks.assert_alive_and_drained(*pair.servers, limit_s=60)
    loaded = checks.loaded_tokens(pair.decode) - so_far
    if size == 32 or device != "cpu":
        assert loaded == sum(map(len, prompts))
    else:
        # vLLM counts the short prompt's load, which fails at the handshake and is then computed.
        assert loaded <= (len(prompts[-1]) if patches == STOCK else 0)
