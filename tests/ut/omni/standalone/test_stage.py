"""Extraction from vllm-omni's own pipelines, through the real command line and engine."""

import itertools
from pathlib import Path

import pytest

from kv_patches.engine import added_fields

pytestmark = pytest.mark.slow

TRANSFORM = "custom_process_next_stage_input_func"
SHARED_MEMORY = {"name": "SharedMemoryConnector"}
MOONCAKE = {
    "name": "MooncakeTransferEngineConnector",
    "extra": {"host": "192.0.2.1", "zmq_port": 25100, "sender_host": "thinker.test"},
}


def deploy(*edges, **more):
    later = [
        {"stage_id": n + 1, "input_connectors": {f"from_stage_{n}": edge}} for n, edge in enumerate(edges)
    ]
    pipeline = "qwen3_omni_moe" if len(edges) == 2 else "qwen3_tts"
    return {"pipeline": pipeline, "async_chunk": False, "stages": [{"stage_id": 0}, *later], **more}


@pytest.fixture
def started(configure, serve):
    """The stage's config, its engine's arguments, and its incoming and outgoing connectors."""

    def started(deploy, stage_id, *flags):
        engine = configure(deploy, "--standalone", "--stage-id", stage_id, *flags)
        assert not engine.single_stage_mode
        [config] = engine.stage_configs
        [arguments] = serve.engine_arguments(engine)
        return (
            config,
            arguments,
            *arguments["stage_connector_spec"]["extra"][added_fields.STANDALONE].values(),
        )

    return started


def test_a_middle_stage_by_handle_keeps_its_id_and_gets_a_connector_for_each_edge(started):
    config, arguments, incoming, outgoing = started(deploy(MOONCAKE, MOONCAKE), 1, "--max-num-seqs", 3)
    assert (config.stage_id, arguments["stage_id"], arguments["model_stage"]) == (0, 1, "talker")
    assert (config.final_output, config.final_output_type) == (True, "latent")
    assert config.custom_process_input_func.endswith("thinker2talker_token_only")
    assert arguments[TRANSFORM].endswith("talker2code2wav_full_payload")
    assert arguments["max_num_seqs"] == 3
    assert not {"standalone", "allowed_senders"} & arguments.keys()
    assert incoming["extra"]["role"] == "receiver"
    assert (outgoing["extra"]["role"], outgoing["extra"]["zmq_port"]) == ("sender", 25100)


@pytest.mark.parametrize(("stage_id", "output_type"), [(0, "text"), (1, "latent"), (2, "audio")])
def test_shared_memory_is_cleared_for_inline_transfer(started, stage_id, output_type):
    config, arguments, *connectors = started(deploy(SHARED_MEMORY, SHARED_MEMORY), stage_id)
    assert connectors == [None, None]
    assert TRANSFORM not in arguments
    assert "role" not in arguments["stage_connector_spec"]["extra"]
    assert config.final_output_type == output_type


def test_each_edge_decides_for_itself(started):
    _, arguments, incoming, outgoing = started(deploy(MOONCAKE, SHARED_MEMORY), 1)
    assert (incoming["name"], outgoing) == (MOONCAKE["name"], None)
    assert TRANSFORM not in arguments


@pytest.mark.parametrize("edges", itertools.product([SHARED_MEMORY, MOONCAKE], repeat=2), ids=range(4))
def test_each_stage_gets_the_settings_that_it_has_in_the_whole_pipeline(started, edges):
    from vllm_omni.distributed.omni_connectors import load_omni_transfer_config
    from vllm_omni.engine.stage_init_utils import get_stage_connector_spec

    config = deploy(*(edge | {"extra": {"setting": n, f"setting{n}": n}} for n, edge in enumerate(edges)))

    def settings(spec):
        return {name: value for name, value in spec["extra"].items() if "setting" in name}

    whole = [
        settings(get_stage_connector_spec(load_omni_transfer_config(config_dict=config), n, False))
        for n in range(3)
    ]
    assert [each["setting"] for each in whole] == [0, 0, 1]
    assert [settings(started(config, stage_id)[1]["stage_connector_spec"]) for stage_id in range(3)] == whole


def test_async_chunk_is_turned_off_with_a_warning(started, mocker):
    warning = mocker.patch("kv_patches.runtime.logger.warning")
    config, arguments, *_ = started(deploy(MOONCAKE, MOONCAKE, async_chunk=True), 1)
    assert "async_chunk" in warning.call_args.args[0]
    assert not arguments["async_chunk"]
    assert arguments[TRANSFORM].endswith("full_payload")
    assert config.custom_process_input_func.endswith("token_only")


def test_a_stage_runs_on_the_v1_model_runner_with_a_warning(started, mocker):
    from vllm_omni.config.stage_config import DeployConfig

    if not hasattr(DeployConfig, "model_runner"):
        pytest.skip("this release has one model runner")
    warning = mocker.patch("kv_patches.runtime.logger.warning")
    _, arguments, *_ = started(deploy(MOONCAKE, model_runner="v2"), 1)
    assert "model_runner is v2" in warning.call_args.args[0]
    assert not arguments.get("use_v2_model_runner")


def test_the_deploy_configs_hosts_are_allowed_beside_the_flags(configure):
    engine = configure(
        deploy(MOONCAKE), "--standalone", "--stage-id", 1, "--allowed-senders", "203.0.113.0/24"
    )
    from kv_patches.omni.standalone.engine import standalone_of

    senders = standalone_of(engine).senders
    assert set(map(str, senders.networks)) == {"192.0.2.1/32", "203.0.113.0/24"}
    assert senders.names == {"thinker.test"}


def test_an_unknown_stage_is_refused_with_the_pipelines_stages(started):
    with pytest.raises(ValueError, match=r"--stage-id 2 .* 0 \(qwen3_tts\), 1 \(code2wav\)"):
        started(deploy(SHARED_MEMORY), 2)


def test_a_stage_that_needs_the_orchestrator_is_refused(started):
    with pytest.raises(ValueError, match=r"cannot run stage 0: .*diffusion"):
        started({"pipeline": "bagel", "async_chunk": False, "stages": [{"stage_id": 0}, {"stage_id": 1}]}, 0)


def test_the_example_config_takes_its_port_from_the_environment(started, monkeypatch):
    import yaml

    example = yaml.safe_load((Path(__file__).parents[4] / "examples/omni_stages/qwen3_omni.yaml").read_text())
    with pytest.raises(ValueError, match=r"zmq_port is '\$CONNECTOR_PORT'"):
        started(example, 1)
    monkeypatch.setenv("CONNECTOR_PORT", "8102")
    assert started(example, 1)[3]["extra"]["zmq_port"] == 8102


@pytest.mark.parametrize(
    ("pipeline", "stage_id"), [("qwen3_tts", 0), ("qwen3_tts", 1), ("qwen3_omni_moe", 1)]
)
def test_the_deploy_config_that_vllm_omni_ships_runs_standalone(started, pipeline, stage_id):
    """Its stages stream chunks, and from 0.30 may ask for the V2 runner."""
    import vllm_omni
    import yaml

    shipped = yaml.safe_load((Path(vllm_omni.__file__).parent / f"deploy/{pipeline}.yaml").read_text())
    _, arguments, *connectors = started({**shipped, "pipeline": pipeline}, stage_id)
    assert (arguments["stage_id"], connectors) == (stage_id, [None, None])
    assert not arguments["async_chunk"]
    assert not arguments.get("use_v2_model_runner")


def test_an_ordinary_engine_keeps_every_stage_after_a_standalone_one(started, configure):
    started(deploy(MOONCAKE), 1)
    configs = configure(deploy(MOONCAKE)).stage_configs
    assert [(each.stage_id, each.final_output) for each in configs] == [(0, False), (1, True)]
