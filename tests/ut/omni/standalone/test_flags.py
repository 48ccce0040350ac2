import pytest

from kv_patches.omni.standalone import adapter
from kv_patches.runtime.build import Build

# Importing vllm-omni's API server and building its parser take seconds.
pytestmark = pytest.mark.slow


@pytest.fixture
def parse(serve, tmp_path):
    words = serve.write_model(tmp_path, {"pipeline": "qwen3_tts"})[:2]
    return lambda flags: serve.parse(*words, *flags.split())


def test_an_ordinary_server_gets_no_new_argument(parse):
    assert not {"standalone", "allowed_senders"} & vars(parse("")).keys()


def test_a_stage_id_alone_still_asks_for_a_master(parse):
    with pytest.raises(ValueError, match="--omni-master-address"):
        parse("--stage-id 1")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--standalone", "--standalone.*--stage-id"),
        ("--standalone --stage-id 0 --headless", "--standalone.*--headless"),
        ("--allowed-senders 127.0.0.0/8", "--allowed-senders.*--standalone"),
    ],
)
def test_the_error_names_both_flags(parse, flags, named):
    with pytest.raises(ValueError, match=named):
        parse(flags)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--stage-id 0 --omni-master-port 9", "--omni-master-port"),
        ("--stage-id 0 --omni-dp-size-local 2", "--omni-dp-size-local"),
        ("--stage-id 0 --api-server-count 2", "--api-server-count"),
        ("--stage-id 0 --allowed-senders 127.0.0.0/40", "127.0.0.0/40"),
        ("--stage-id 0 --omni-heartbeat-timeout 0", "--omni-heartbeat-timeout"),
    ],
)
def test_what_a_stage_cannot_honour_is_refused(supported, parse, flags, named):
    with pytest.raises(ValueError, match=named):
        parse(f"--standalone {flags}")


def test_a_negative_stage_id_is_refused(parse, capsys):
    """From 0.32, vllm-omni's own parser does that."""
    with pytest.raises((ValueError, SystemExit)) as refusal:
        parse("--standalone --stage-id -1")
    assert "0 or more" in str(refusal.value) or "non-negative" in capsys.readouterr().err


def test_standalone_works_or_is_refused_with_the_reason(parse):
    flags = "--standalone --stage-id 0 --allowed-senders a.test b.test --allowed-senders c.test"
    if adapter.refusal(Build.installed()):
        with pytest.raises(
            ValueError, match=r"--standalone is not supported on vllm-omni \d.* is (missing|now)"
        ):
            parse(flags)
    else:
        arguments = parse(flags)
        assert (arguments.stage_id, arguments.allowed_senders) == (0, ["a.test", "b.test", "c.test"])
