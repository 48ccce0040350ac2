"""What the tests send, and how they read the answers."""

from tests.e2e.omni_standalone.rig import (
    codes_in,
)

PROMPT, CODES = "w3 w4 w9", [3, 4, 9, 10, 11, 12, 13]


def inline(codes):
    return {"codes": {"audio": codes}}


def spoken(vocoder, handle):
    return codes_in(vocoder.run(kv_transfer_params=handle).raise_for_status().content)


def assert_refused(response, status, words):
    assert response.status_code == status, response.text
    assert set(response.json()) == {"error", "request_id"}
    assert response.json()["request_id"] == response.headers["X-Request-Id"]
    assert words in response.json()["error"]
