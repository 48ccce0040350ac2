"""Real `vllm serve --omni` servers of vllm-omni's pipelines and a toy one, orchestrated or standalone."""

import base64
import importlib.util
import io
import itertools
import json
from pathlib import Path

import httpx
import yaml

from tests.e2e.server import MODEL_NAME, Server, free_port

INPUT_WAIT_S = 6
MAX_MODEL_LEN = 256
POOL_BYTES = 48 << 20
MODEL = {
    "model_type": "llama",
    "architectures": ["ToyThinker"],
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vocab_size": 64,
    "max_position_embeddings": MAX_MODEL_LEN,
    "bos_token_id": 0,
    "eos_token_id": 63,
}
# vllm-omni starts the engines of one device one after another.
_devices = itertools.count(100)


def write_model(folder):
    """The toy model. Its words are w0 to w63, and w63 ends an answer."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODEL))
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(64)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w63", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def connector(by_handle, **extra):
    if not by_handle:
        return {"name": "SharedMemoryConnector", "extra": extra}
    port = free_port()
    address = {"host": "127.0.0.1", "zmq_port": port, "sender_host": "127.0.0.1", "sender_zmq_port": port}
    pool = {"protocol": "tcp", "memory_pool_device": "cpu:0", "memory_pool_size": POOL_BYTES}
    return {"name": "MooncakeTransferEngineConnector", "extra": {**extra, **address, **pool}}


def toy(by_handle=True):
    """The deploy config of the toy thinker and vocoder."""
    settings = {
        "max_num_seqs": 16,
        "max_model_len": MAX_MODEL_LEN,
        "max_num_batched_tokens": 4096,
        "enforce_eager": True,
        "async_scheduling": False,
        "enable_prefix_caching": False,
        "load_format": "dummy",
        "default_sampling_params": {"temperature": 0.0, "max_tokens": 5},
    }
    stages = [{"stage_id": 0}, {"stage_id": 1, "input_connectors": {"from_stage_0": "edge"}}]
    return {
        "pipeline": "toy_chat",
        "async_chunk": False,
        "dtype": "float32",
        "distributed_executor_backend": "uni",
        "connectors": {"edge": connector(by_handle, codebook_size=64)},
        "stages": [stage | settings for stage in stages],
    }


def shipped(pipeline, device, by_handle, extra, sampling, orchestrated):
    """vllm-omni's deploy config for the pipeline, made to fit a tiny model and one device.

    `by_handle` has a flag for each edge, `extra` is added to each edge's settings, and `sampling` to the
    default sampling of the stages that it names.
    """
    package = Path(importlib.util.find_spec("vllm_omni").origin).parent
    deploy = yaml.safe_load((package / f"deploy/{pipeline}.yaml").read_text())
    [own] = deploy["connectors"].values()
    small = {"max_num_seqs": 4, "max_model_len": 1024, "max_num_batched_tokens": 1024, "load_format": "dummy"}
    on_cpu = {"enforce_eager": True, "block_size": 32, "devices": None, "moe_backend": "auto"}
    for number, stage in enumerate(deploy["stages"]):
        stage |= small | (on_cpu if device == "cpu" else {"devices": "0", "gpu_memory_utilization": 0.05})
        stage["default_sampling_params"] |= sampling.get(number, {})
        stage["input_connectors"] = {f"from_stage_{number - 1}": f"edge{number - 1}"} if number else {}
        stage.pop("output_connectors", None)
    edges = {
        f"edge{number}": connector(flag, **own["extra"] | extra) for number, flag in enumerate(by_handle)
    }
    deploy |= {"pipeline": pipeline, "connectors": edges, "dtype": "bfloat16"}
    if orchestrated:
        # A standalone stage chooses these itself. Streamed chunks give other audio than a whole payload.
        deploy |= {"async_chunk": False, **({"model_runner": "v1"} if "model_runner" in deploy else {})}
    return deploy | {"distributed_executor_backend": "uni"}


def variables(device, spawn=False):
    return {
        "TOY_OMNI_PIPELINE": device,
        "TOY_OMNI_FORK": "" if spawn or device != "cpu" else "1",
        "TOY_VISIBLE_DEVICES": str(next(_devices)),
        "TORCH_CPU_PLATFORM": "0",
        "VLLM_OMNI_INPUT_WAIT_TIMEOUT_S": str(INPUT_WAIT_S),
    }


class OmniServer(Server):
    """The whole pipeline, or with `stage` only that one."""

    def __init__(self, model, name, deploy, *flags, stage=None, spawn=False, device="cpu", **options):
        (file := model.parent / f"{name}.yaml").write_text(yaml.safe_dump(deploy))
        role = () if stage is None else ("--standalone", "--stage-id", stage)
        options.update(log=model.parent / f"{name}.log", device=device, env=variables(device, spawn))
        super().__init__(model, "--omni", "--deploy-config", file, *role, *flags, defaults=False, **options)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)

    def stop(self):
        """An orderly end takes seconds for each server."""
        self.http.close()
        self.kill()

    def run(self, **body):
        return self.http.post("/v1/stage/run", json=body)

    def chat(self, text, **options):
        return self.http.post("/v1/chat/completions", json=chat_body(text, **options))

    def handle(self, text, **options):
        return self.chat(text, **options).raise_for_status().json()["kv_transfer_params"]


def chat_body(text, **options):
    return {"model": MODEL_NAME, "messages": [{"role": "user", "content": text}], **options}


def codes_in(audio):
    """The codes that the toy vocoder made this audio of."""
    import soundfile

    samples, rate = soundfile.read(io.BytesIO(audio))
    assert rate == 16000
    assert len(samples) % 100 == 0
    return [round(sample * 64) for sample in samples[50::100]]


def assert_is_sound(audio):
    """Silence or a clipped signal would be the same whatever the stages had passed on."""
    import soundfile

    samples, _ = soundfile.read(io.BytesIO(audio))
    assert len(set(samples)) > 100


def chat_audio(response):
    """The audio in an orchestrated pipeline's answer to a chat."""
    messages = [choice["message"] for choice in response.raise_for_status().json()["choices"]]
    [audio] = [message["audio"] for message in messages if message.get("audio")]
    return base64.b64decode(audio["data"])
