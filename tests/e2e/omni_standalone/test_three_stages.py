"""Thinker, talker and vocoder, by handle over Mooncake."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kv_patches.omni.standalone import signatures
from tests.e2e.omni_standalone.rig import OmniServer, chat_audio, codes_in
from tests.e2e.server import running


@pytest.fixture(scope="module")
def servers(folder, device):
    def server(name, **options):
        return OmniServer(folder, name, "toy_omni", device=device, **options)

    asynchronous = {"async_scheduling": True}
    servers = SimpleNamespace(
        # Its middle stage cannot send over Mooncake.
        stock=server("stock", by_handle=False, patches="0"),
        thinker=server("thinker", stage=0, settings=asynchronous),
        # Spawned, its engine has only its config to tell it that it is standalone.
        talker=server("talker", stage=1, spawn=True, settings=asynchronous),
        vocoder=server("vocoder", stage=2),
    )
    with running(*vars(servers).values()):
        yield servers


def talk(servers, **body):
    return servers.talker.run(**body, output_mode="intermediate").raise_for_status().json()


def test_the_chain_gives_the_orchestrated_audio(servers):
    """The talker's codes depend on its placeholder's length, on the speaker and on `postprocess()`."""
    chats = [("w3 w4 w9", {}), ("w3 w4 w9", {"speaker": "w20"}), ("w1", {}), ("w7 " * 30, {"max_tokens": 2})]

    def chained(text, options):
        reply = talk(servers, kv_transfer_params=servers.thinker.handle(text, **options))
        return servers.vocoder.run(**reply).raise_for_status().content

    expected = [chat_audio(servers.stock.chat(text, **options)) for text, options in chats]
    assert codes_in(expected[0]) == [14, 15, 16, 17, 1, 2, 3, 4]
    assert codes_in(expected[1]) == [34, 35, 36, 37, 1, 2, 3, 4]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(chained, *zip(*chats, strict=True))) == expected


def test_a_middle_stage_takes_inline_codes_and_gives_both_codes_and_a_handle(servers):
    reply = talk(servers, stage_output={"codes": {"audio": [5, 6]}}, max_tokens=3, request_id="middle")
    handle = reply.pop("kv_transfer_params")
    frames = {"codes": {"audio": [[7, 1], [8, 2]]}}
    assert reply == {"request_id": "middle", "stage_output": frames, "finished": True}
    assert codes_in(servers.vocoder.run(kv_transfer_params=handle).content) == [7, 8, 1, 2]
    assert codes_in(servers.vocoder.run(stage_output=frames).content) == [7, 8, 1, 2]


def test_a_middle_stage_has_no_final_output(servers):
    response = servers.talker.run(stage_output={"codes": {"audio": [5]}})
    assert response.status_code == 400
    assert "intermediate" in response.json()["error"]


def test_a_handle_cannot_skip_a_stage(servers):
    response = servers.vocoder.run(kv_transfer_params=servers.thinker.handle("w3"))
    assert response.status_code == 400
    assert "for stage 1" in response.json()["error"]


def test_a_middle_stage_fails_a_reused_handle_and_goes_on(servers):
    handle = servers.thinker.handle("w3")
    first = talk(servers, kv_transfer_params=handle)
    assert servers.talker.run(kv_transfer_params=handle, output_mode="intermediate").status_code == 504
    again = talk(servers, kv_transfer_params=servers.thinker.handle("w3"))
    assert again["stage_output"] == first["stage_output"]


def test_a_talker_never_runs_a_prompt_that_is_longer_than_its_payload(servers):
    """It would read past the thinker's hidden states, which ends its engine."""
    handle = servers.thinker.handle("w3")
    longer = {"prompt": [[0, 100]], "additional_information": {}}
    # Anyone can make a checksum, so only the payload's secret can refuse this one.
    forged = signatures.sign("a guess", signatures.digest(longer))
    response = servers.talker.run(
        kv_transfer_params={**handle, **longer, "signature": forged}, output_mode="intermediate"
    )
    assert response.status_code == 400
    assert "damaged" in response.json()["error"]
    assert talk(servers, kv_transfer_params=servers.thinker.handle("w3"))["finished"]
