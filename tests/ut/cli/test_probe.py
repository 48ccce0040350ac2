"""The end-to-end tests run `probe` on real pairs. These are noisy, odd and broken ones."""

import json
import threading

import pytest

from kv_patches.cli import main
from kv_patches.cli.pairs import client, trials
from tests.ut.cli.toy_pair import BLOCK, toy_server


@pytest.fixture
def prefill():
    with toy_server() as server:
        yield server


@pytest.fixture
def decode():
    with toy_server() as server:
        yield server


@pytest.fixture
def probe(prefill, decode, capsys, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def run(*arguments):
        code = main(["probe", "--json", "--prefill", prefill.url, "--decode", decode.url, *arguments])
        return code, json.loads(capsys.readouterr().out)

    return run


def completions(server):
    return [body for path, body, _ in server.seen if path == "/v1/completions"]


def pulls(server):
    return [body for body in completions(server) if "kv_transfer_params" in body]


@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_sound_pair_passes_and_one_wrong_length_is_named_however_the_server_rounds(probe, decode, noise):
    decode.noise = noise
    code, report = probe()
    assert (code, report["ok"], report["notes"]) == (0, True, [])
    assert (report["decode"]["version"], report["decode"]["active"]) == ("7", ["a.b"])
    decode.load = lambda tokens: [0, *tokens[1:]] if len(tokens) == 2 * BLOCK + 1 else tokens
    code, report = probe()
    assert (code, report["failing_lengths"]) == (1, [33])
    assert "length of 33" in report["summary"]


@pytest.mark.parametrize(("step", "code"), [(1 / 4, 0), (2**-20, 1)])
def test_a_peer_may_differ_by_the_step_in_which_an_exact_server_rounds(probe, decode, step, code):
    def load(tokens):
        decode.noise = 0.1
        return tokens

    decode.step, decode.load = step, load
    decode.intercept = lambda path, body: setattr(decode, "noise", 0)
    assert probe()[0] == code


def test_a_server_too_noisy_to_show_a_wrong_block_does_not_pass(probe, decode):
    decode.noise = 3
    code, report = probe()
    assert (code, report["ok"]) == (2, False)


def test_its_requests_are_few_and_share_no_cache_with_any_other(probe, prefill, decode):
    _, report = probe()
    assert report["requests"] == len(completions(prefill) + completions(decode)) < 60
    salts = [body["cache_salt"] for body in completions(decode)]
    assert len(set(salts)) == len(salts)
    paths = {path for path, *_ in prefill.seen + decode.seen}
    assert paths == {"/v1/models", "/version", "/metrics", "/v1/completions"}


def test_lengths_lie_around_both_block_sizes_and_each_dcp_round():
    lengths = trials.boundary_lengths([16, 48], [3], longest=200)
    assert {15, 16, 17, 47, 48, 49, 63, 64, 65, 143, 144, 145} <= set(lengths)
    assert max(lengths) == 200


@pytest.mark.parametrize("details", [False, True])
def test_right_answers_that_were_computed_and_not_pulled_fail(probe, decode, details):
    decode.details = details
    decode.load = lambda tokens: tokens if len(tokens) < 100 else None
    code, report = probe()
    assert (code, report["failing_lengths"][0]) == (1, 127)
    assert "did not pull" in report["summary"]


def test_loads_that_fail_and_are_computed_again_fail(probe, decode):
    decode.load = lambda tokens: decode.counters.update(failed=1) or tokens
    code, report = probe("--lengths", "40")
    assert (code, report["prompts"][0]["pull"]) == (1, "failed")


def test_other_traffic_is_never_taken_for_proof_of_a_pull(probe, decode):
    decode.meanwhile = lambda: decode.counters.update(loaded=500, computed=500)
    code, report = probe("--lengths", "40")
    assert (code, report["prompts"][0]["pull"], len(report["notes"])) == (0, "likely", 1)
    decode.details = True
    assert probe("--lengths", "40")[1]["prompts"][0]["pull"] == "confirmed"


def test_with_no_sign_of_a_pull_it_does_not_pass(probe, decode):
    decode.has_metrics = False
    code, report = probe()
    assert code == 2
    assert "nothing shows that KV was pulled" in report["summary"]


@pytest.mark.parametrize("hand_off", [None, {"remote_block_ids": [[]]}, {"remote_block_ids": None}])
def test_a_hand_off_that_would_kill_a_stock_decode_server_is_not_passed_on(probe, prefill, decode, hand_off):
    prefill.intercept = lambda path, body: body and (200, {"kv_transfer_params": hand_off})
    code, report = probe()
    assert (code, report["failing_lengths"], pulls(decode)) == (1, [15], [])


def test_a_pull_that_hangs_ends_the_probe_at_that_length(probe, decode):
    released = threading.Event()
    decode.load = lambda tokens: released.wait(30) and tokens
    code, report = probe("--timeout", "2s")
    released.set()
    assert (code, report["failing_lengths"], len(pulls(decode))) == (1, [15], 1)
    assert "did not answer in 2 s" in report["summary"]


def test_with_mooncake_each_pull_names_the_dp_rank_that_was_asked_and_the_bootstrap_gets_no_key(
    probe, prefill, decode
):
    prefill.key = decode.key = "secret"
    with toy_server() as bootstrap:
        assert probe("--bootstrap", bootstrap.url, "--api-key", " secret\r\n")[0] == 0
    assert [headers["Authorization"] for *_, headers in bootstrap.seen] == [None]
    asked = {
        body["kv_transfer_params"]["transfer_id"]: headers["X-data-parallel-rank"]
        for _, body, headers in prefill.seen
        if body
    }
    named = [body["kv_transfer_params"] for body in pulls(decode)]
    assert {(asked[each["transfer_id"]], each["remote_engine_id"]) for each in named} == {
        ("0", "first"),
        ("1", "second"),
    }


def test_a_mooncake_pair_that_looks_swapped_gets_no_request(probe, prefill, decode):
    prefill.counters.update(loaded=100, needed=900)
    code, report = probe("--bootstrap", prefill.url)
    assert (code, completions(prefill) + completions(decode)) == (2, [])
    assert "swapped" in report["summary"]


def test_a_wrong_key_is_named_and_not_shown(probe, decode, monkeypatch):
    decode.key = "secret"
    code, report = probe("--api-key", "guess")
    assert code == 2
    assert "--api-key" in report["summary"]
    assert "guess" not in json.dumps(report)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert probe()[0] == 0


def test_it_follows_no_redirect_and_uses_no_proxy(probe, decode, monkeypatch):
    with toy_server() as other:
        monkeypatch.setenv("http_proxy", other.url)
        monkeypatch.setenv("no_proxy", "")
        decode.intercept = lambda path, body: body and (307, other.url + path)
        assert probe()[0] == 2
    assert other.seen == []


@pytest.mark.parametrize("path", ["/v1/models", "/v1/completions", "/query"])
@pytest.mark.parametrize("answer", ["<html>", [], {"data": [1], "choices": [{"logprobs": None}]}])
def test_a_server_that_is_not_vllm_gives_a_message(probe, decode, path, answer):
    decode.intercept = lambda asked, body: asked == path and (200, answer)
    code, report = probe("--bootstrap", decode.url)
    assert code == 2
    assert report["summary"].startswith("The pair could not be checked")


@pytest.mark.parametrize("lengths", ["1", "1m", ",".join(map(str, range(2, 40)))])
def test_lengths_past_a_limit_are_refused_before_any_completion(probe, decode, lengths):
    assert (probe("--lengths", lengths)[0], completions(decode)) == (2, [])


@pytest.mark.parametrize(
    "typed", ["d:8000", " HTTP://D:8000/ ", "http://d:8000/v1/", "d:8000/v1/completions"]
)
def test_a_url_may_be_typed_as_a_client_has_it(typed):
    assert client.url(typed) == "http://d:8000"


@pytest.mark.parametrize("typed", ["", "ftp://d", "d:port", "http://me:secret@d", "http://[::1", "d/a b"])
def test_a_bad_url_is_refused_and_not_repeated(typed, prefill, capsys):
    with pytest.raises(SystemExit):
        main(["probe", "--prefill", prefill.url, "--decode", typed])
    shown = capsys.readouterr().err
    assert "expected a URL" in shown
    assert "secret" not in shown
