"""`kv_checksum: enforce` on real NIXL and Mooncake pairs, with a tiny model and with a trained one."""

import pytest

pytest.importorskip("vllm")

from huggingface_hub import snapshot_download

from tests.e2e import damage, probe, tiny_model
from tests.e2e.checks import run_probe
from tests.e2e.pair import DecodeServer, NixlPair, NixlServer, Pair, PrefillServer
from tests.e2e.server import FORK, running
from tools.environments import TRAINED_MODEL

BLOCK = 32
PROMPTS = tiny_model.prompts(len(damage.KINDS), 100, 130, seed=1) + tiny_model.prompts(8, 2, 130, seed=2)
TP_2, BFLOAT16 = ("--tensor-parallel-size", 2), ("--dtype", "bfloat16")


@pytest.fixture
def servers(device, logs, request):
    def make(connector, model, of_prefill, of_decode, patches="1"):
        def options(side):
            log, env = logs / f"{request.node.name}-{side}.log", FORK | probe.ENVIRONMENT
            extra = {"kv_checksum": "enforce"}
            return {"log": log, "device": device, "env": env, "extra": extra, "patches": patches}

        of_prefill, of_decode = ((*damage.ARGUMENTS, *each) for each in (of_prefill, of_decode))
        if connector == "mooncake":
            return (
                PrefillServer(model, *of_prefill, **options("prefill")),
                DecodeServer(model, *of_decode, on_failure="recompute", **options("decode")),
            )
        return (
            NixlServer(model, "kv_producer", *of_prefill, **options("prefill")),
            NixlServer(model, "kv_consumer", *of_decode, on_failure="recompute", **options("decode")),
        )

    return make


@pytest.fixture
def trained():
    """`make matrix` downloads it, since the tests have no network."""
    return snapshot_download(TRAINED_MODEL, local_files_only=True, allow_patterns="*.safetensors")


@pytest.mark.devices(2)
def test_nixl_from_tp_2_to_tp_1(servers, model, expected):
    with running(*servers("nixl", model, TP_2, ())) as pair:
        damage.assert_each_kind_is_caught(NixlPair(*pair), PROMPTS, expected(PROMPTS), size=BLOCK)


@pytest.mark.devices(2)
def test_mooncake_from_tp_1_to_tp_2(servers, model, expected):
    with running(*servers("mooncake", model, (), TP_2)) as pair:
        bootstrap = ("--bootstrap", pair[0].bootstrap_url)
        damage.assert_each_kind_is_caught(Pair(*pair), PROMPTS, expected(PROMPTS), *bootstrap, size=BLOCK)


def test_a_trained_model_in_bfloat16(servers, trained):
    with running(*servers("nixl", trained, BFLOAT16, BFLOAT16)) as pair:
        damage.assert_each_kind_is_caught(NixlPair(*pair), PROMPTS[:9], None, size=BLOCK)


def test_probe_calls_no_length_of_a_stock_pair_sound_at_which_a_block_is_misread(servers, trained):
    with running(*servers("nixl", trained, BFLOAT16, BFLOAT16, patches="0")) as pair:
        _, report = run_probe(*pair, "--lengths", "33 129")
        assert report["failing_lengths"] == []
        assert {each["checked_by"] for each in report["prompts"]} == {"log-probabilities"}
        damage.start("a misread block", *pair)
        _, report = run_probe(*pair, "--lengths", "129 161 257")
        assert "sound" not in {each["result"] for each in report["prompts"]}
