"""The check between real schedulers, runners and NIXL connectors."""

import base64
from dataclasses import replace
from unittest import mock

import msgspec
import pytest

pytest.importorskip("vllm.utils.hashing")

import torch
from vllm import __version_tuple__
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

from kv_patches.engine.added_fields import CHECK, CHECKSUM, VERDICT
from kv_patches.transfer.checksum import messages, releases, sums
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl import ranks
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE, SETUP, Fleet

pytestmark = pytest.mark.patch("worker.kv-checksum")
LONG = replace(SETUP, pool=40)


@pytest.fixture
def fleet():
    with Fleet(real_library=False) as made:
        yield made


def start(fleet, mode="enforce", prefill=None, decode=None, policy="fail", **options):
    modes = (mode, mode) if isinstance(mode, str) else mode
    return [
        fleet.start(
            role,
            replace(LONG, **(changes or {})),
            extra={"kv_checksum": each},
            **options,
            kv_load_failure_policy=policy,
        )
        for role, changes, each in zip(("kv_producer", "kv_consumer"), (prefill, decode), modes, strict=True)
    ]


def damage(prefill, hand_off, token, rank=0):
    """One value of one head of one token, in the first layer."""
    layer = prefill.server.executor.stages[0].model.stack[0]
    table = hand_off["remote_block_ids"]
    table = table[0] if isinstance(table[0], list) else table
    layer.shards[rank][table[token // layer.block_size], -1, token % layer.block_size, 0] += 1


def damaged(fleet, prefill, decode, work, token=5, rank=0, params=REMOTE_DECODE):
    hand_off = fleet.ask(prefill, work, params).hand_off
    damage(prefill, hand_off, token, rank)
    return fleet.ask(decode, work, hand_off)


def summary(verdicts):
    return [each.reason.value if each.reason else each.result.value for each in verdicts]


SAME = {}
LAYOUTS = {
    "equal": (SAME, SAME),
    "TP 1 to 2": (SAME, {"tp": 2}),
    "TP 4 to 2": ({"tp": 4}, {"tp": 2}),
    "TP 2 to replicated heads": ({"tp": 2}, {"tp": 8}),
    "a chunked prefill": ({"token_budget": 8}, SAME),
    "no async scheduling": ({"async_scheduling": False},) * 2,
    "the V2 runner": ({"v2_runner": True},) * 2,
    "drafts": ({"draft_tokens": 2},) * 2,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sound_load_is_served_and_one_changed_value_fails_the_load(fleet, verdicts, layout):
    if layout in ("TP 4 to 2", "TP 2 to replicated heads") and __version_tuple__[:2] < (0, 21):
        pytest.skip("this release's connector refuses these sizes of TP")
    prefill, decode = start(fleet, "require", *LAYOUTS[layout])
    for length in (3, 16, 19):
        assert fleet.through(prefill, decode, job(f"of {length}", length, 4)).is_right
    assert summary(verdicts) == ["sound"] * 3
    assert damaged(fleet, prefill, decode, job("b", 19, 4), 9, prefill.setup.tp - 1).failed
    assert verdicts[-1].tokens == [[8, 12]]
    fleet.check_drained()


@pytest.mark.skipif(ranks.KEYS_APART, reason="these releases' workers cannot rearrange a cache on a CPU")
def test_blocks_of_unequal_size_are_compared_by_the_larger(fleet, verdicts):
    prefill, decode = start(fleet, "require", decode={"block_size": 8})
    assert fleet.through(prefill, decode, job("a", 19, 4)).is_right
    assert damaged(fleet, prefill, decode, job("b", 19, 4), 13).failed
    assert (verdicts[0].compared, verdicts[1].tokens) == (19, [[8, 16]])


@pytest.fixture
def mamba2(monkeypatch):
    """The scripted layer gets the two states that NIXL expects, in a page of an attention block's size."""
    if not hasattr(mamba_utils, "get_conv_state_layout"):
        pytest.skip("this release's NIXL connector moves no state by its parts")
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    monkeypatch.setattr(ranks.model.Recurrent, "get_state_shape", lambda _: ((16, 1), (2, 1, 8)))
    monkeypatch.setattr(ranks.model.Recurrent, "get_state_dtype", lambda _: (torch.float32,) * 2)
    monkeypatch.setattr(
        ranks.model.Recurrent, "cache", property(lambda layer: layer.kv_cache[0][..., 0].numpy())
    )
    mamba_utils.get_conv_state_layout.cache_clear()
    yield
    mamba_utils.get_conv_state_layout.cache_clear()


@pytest.mark.parametrize(
    "changes", [{"windows": (None, 6)}, {"recurrent": True, "prefix_caching": False}], ids=["window", "Mamba"]
)
def test_each_cache_group_of_a_hybrid_model_is_checked(fleet, verdicts, changes, request):
    if "recurrent" in changes:
        request.getfixturevalue("mamba2")
    prefill, decode = start(fleet, "require", changes, changes)
    for length in (7, 16, 21):
        assert fleet.through(prefill, decode, job(f"of {length}", length, 4)).is_right
    assert summary(verdicts) == ["sound"] * 3
    work = job("b", 21, 4)
    hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
    prefill.server.executor.stages[0].model.stack[1].cache[hand_off["remote_block_ids"][1][-1], 0] += 1
    assert fleet.ask(decode, work, hand_off).failed
    assert verdicts[-1].group == 1
    fleet.check_drained()


def test_only_the_blocks_after_a_prefix_hit_are_compared(fleet, verdicts):
    prefill, decode = start(fleet)
    work = job("a", 19, 4)
    fleet.ask(decode, job("its start", 0, 1, prompt=work.prompt[:9]))
    assert damaged(fleet, prefill, decode, work, token=2).is_right
    assert [(each.result.value, each.compared) for each in verdicts] == [("sound", 11)]


@pytest.mark.parametrize("beside", [None, []], ids=["alone", "under MultiConnector"])
def test_a_corrupt_load_is_computed_again_and_none_of_it_is_cached(fleet, verdicts, log, beside):
    prefill, decode = start(fleet, "enforce", decode={"tp": 2}, policy="recompute", beside=beside)
    work = job("a", 19, 4)
    assert damaged(fleet, prefill, decode, work).is_right
    assert fleet.ask(decode, replace(work, name="again")).is_right
    assert summary(verdicts) == ["corrupt"]
    peer = f"127.0.0.1:{prefill.host.port}"
    assert f"mismatch: request 'a' from '{peer}', cache group 0, ranks 0, 1, tokens 4-7" in log.text
    fleet.check_drained()


def test_a_corrupt_load_that_fails_its_request_leaves_nothing_in_the_prefix_cache(fleet):
    prefill, decode = start(fleet)
    work = job("a", 19, 4)
    assert damaged(fleet, prefill, decode, work).failed
    assert fleet.ask(decode, replace(work, name="again")).is_right


def test_report_changes_no_outcome(fleet, verdicts):
    assert damaged(fleet, *start(fleet, " Report "), job("a", 19, 4)).complaint()
    assert summary(verdicts) == ["corrupt"]


def test_off_sums_nothing_but_for_a_request_that_asks_and_then_only_reports(fleet, verdicts, monkeypatch):
    prefill, decode = start(fleet, "off")
    with monkeypatch.context() as quiet:
        quiet.setattr(sums, "start", None)
        work = job("a", 19, 4)
        hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
        assert CHECKSUM not in hand_off
        assert fleet.ask(decode, work, hand_off).is_right
    assert not verdicts
    client = damaged(fleet, prefill, decode, job("b", 19, 4), params=REMOTE_DECODE | {CHECK: True})
    assert client.complaint()
    found = {"result": "corrupt", "compared": 19, "group": 0, "ranks": [0], "tokens": [[4, 8]]}
    assert client.hand_off[VERDICT] == found


def packed(value):
    return base64.b64encode(msgspec.msgpack.encode(value)).decode()


def with_group(**changes):
    def edit(text):
        tokens, dcp, [group] = msgspec.msgpack.decode(base64.b64decode(text))
        fields = dict(zip(("kind", "span", "first", "sums"), group, strict=True)) | changes
        return packed([tokens, dcp, [list(fields.values())]])

    return edit


FIELDS = {
    "dropped": (lambda text: None, "no_checksum"),
    "cut": (lambda text: text[:-9], "malformed"),
    "a number": (lambda text: 7, "malformed"),
    "a list": (lambda text: [text], "malformed"),
    "not ASCII": (lambda text: "é" * 8, "malformed"),
    "deeply nested": (lambda text: base64.b64encode(b"\x91" * 100_000).decode(), "malformed"),
    "no sums": (with_group(sums=[]), "malformed"),
    "half a sum": (with_group(sums=[b"1234"]), "malformed"),
    "no span": (with_group(span=0), "malformed"),
    "empty sums": (with_group(sums=[b""]), "no_common_block"),
    "far blocks": (with_group(first=1 << 31), "no_common_block"),
    "another kind": (with_group(kind=-1), "unlike_pages"),
}


@pytest.mark.parametrize("mode", ["enforce", "require"])
def test_a_missing_or_malformed_checksum_leaves_the_load_unchecked(fleet, verdicts, mode):
    prefill, decode = start(fleet, mode)
    for name, (edit, _) in FIELDS.items():
        work = job(name, 19, 4)
        hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
        client = fleet.ask(decode, work, hand_off | {CHECKSUM: edit(hand_off[CHECKSUM])})
        assert client.is_right if mode == "enforce" else client.failed, name
    assert summary(verdicts) == [reason for _, reason in FIELDS.values()]
    fleet.check_drained()


@pytest.mark.parametrize("modes", [("off", "enforce"), ("enforce", "off")], ids=str)
def test_one_side_may_have_the_check_off(fleet, verdicts, modes):
    assert fleet.through(*start(fleet, modes), job("a", 19, 4)).is_right
    assert summary(verdicts) == ["no_checksum"] * (modes[1] != "off")


def test_a_device_that_does_not_wrap_around_checks_nothing(fleet, verdicts, monkeypatch):
    monkeypatch.setattr(sums, "wraps_around", lambda device: False)
    assert fleet.through(*start(fleet), job("a", 19, 4)).is_right
    assert summary(verdicts) == ["device"]


def test_an_error_in_the_sum_leaves_the_load_unchecked_and_the_engines_alive(fleet, verdicts, monkeypatch):
    prefill, decode = start(fleet)
    monkeypatch.setattr(sums, "start", None)
    assert fleet.through(prefill, decode, job("a", 19, 4)).is_right
    assert summary(verdicts) == ["missing_rank"]


def test_a_load_that_fails_or_is_aborted_gets_no_verdict(fleet, verdicts):
    prefill, decode = start(fleet)
    for name in ("aborted", "failed"):
        work = job(name, 19, 4)
        client = decode.send(work, fleet.ask(prefill, work, REMOTE_DECODE).hand_off)
        with fleet.network.congested():
            fleet.posted_reads()
            decode.abort(client) if name == "aborted" else fleet.network.cut(prefill.host)
        fleet.run(lambda: not decode.server.has_work)
    assert (client.failed, verdicts) == (True, [])


def test_an_unknown_mode_stops_start_up_and_names_the_modes(fleet):
    with pytest.raises(ValueError, match="must be off, report, enforce or require, not 'on'"):
        start(fleet, "on")


def test_a_malformed_checksum_is_no_error_where_msgspecs_is_no_value_error(monkeypatch):
    """As up to msgspec 0.20. vLLM takes any version of it."""
    decoder = mock.Mock(**{"decode.side_effect": msgspec.MsgspecError})
    monkeypatch.setattr(messages, "_decoder", lambda: decoder)
    assert messages.read_offer(packed(7)) is None


def test_a_prefill_server_whose_ranks_share_out_the_layers_offers_no_sums(fleet, verdicts):
    prefill, decode = start(fleet, prefill={"additional_config": {"enable_kvpp": True}})
    assert fleet.through(prefill, decode, job("a", 19, 4)).is_right
    assert summary(verdicts) == ["unlike_pages"]


def test_hisparses_pool_on_the_host_is_not_summed():
    kinds = [kind for name, kind in vars(managers).items() if name.startswith("HiSparse")]
    if not kinds:
        pytest.skip("this release has no HiSparse")
    assert not any(releases.has_a_block_for_each_run_of_tokens(object.__new__(kind)) for kind in kinds)


def test_a_connector_may_have_a_setting_of_its_own_named_connectors(fleet):
    extra = {"connectors": ["a name"]}
    pair = [fleet.start(role, extra=extra) for role in ("kv_producer", "kv_consumer")]
    assert fleet.through(*pair, job("a", 7, 2)).is_right
