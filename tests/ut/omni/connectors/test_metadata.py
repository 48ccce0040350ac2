import pytest

from kv_patches.omni.connectors.metadata import Malformed, resolve

ADDRESS = {"source_host": "127.0.0.1", "source_port": 7000}
RANKS = {0: ("127.0.0.1", 7000), 1: ("127.0.0.1", 7016)}


@pytest.mark.parametrize(
    "metadata",
    [
        {"source_host": " 127.0.0.1 ", "source_port": "7000"},
        {"source_host": "127.0.0.1", "source_port": 7000.0},
        {"sender_rank": 0},
        {"sender_rank": " 0"},
        {**ADDRESS, "sender_rank": 1},
    ],
)
def test_spellings_of_one_sender_resolve_alike(metadata):
    assert resolve(metadata, RANKS) == ADDRESS


def test_a_rank_takes_a_size_too():
    resolved = resolve({"sender_rank": 1, "data_size": 5, "is_fast_path": True}, RANKS)
    assert resolved == {**ADDRESS, "source_port": 7016, "data_size": 5, "is_fast_path": True}


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("source_host", [None, "", "AUTO", "a b", "127.0.0.1:1;127.0.0.1", "*", 7, "a" * 300]),
        ("source_port", [None, 0, 65536, "x", True, 1.5, [1], float("inf")]),
        ("data_size", [None, 0, -4096, "many", True, float("nan"), 2**64]),
        ("is_fast_path", ["false", 2, []]),
    ],
)
def test_the_reason_names_the_field(field, values):
    for value in values:
        with pytest.raises(Malformed, match=field):
            resolve({**ADDRESS, "data_size": 1, field: value}, RANKS)
