"""Real `vllm serve --omni` servers for the toy pipelines, orchestrated or standalone."""

import base64
import io
import itertools
import json
from pathlib import Path

import httpx

from tests.e2e.server import MODEL_NAME, Server, free_port

INPUT_WAIT_S = 6
MAX_MODEL_LEN = 256
POOL_BYTES = 48 << 20
STAGES = {"toy_chat": 2, "toy_omni": 3, "toy_speech": 2}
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
    """Its words are w0 to w63, and w63 ends an answer."""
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


def mooncake(port):
    address = {"host": "127.0.0.1", "zmq_port": port, "sender_host": "127.0.0.1", "sender_zmq_port": port}
    pool = {"protocol": "tcp", "memory_pool_device": "cpu:0", "memory_pool_size": POOL_BYTES}
    return {"name": "MooncakeTransferEngineConnector", "extra": {**address, **pool}}


SHARED_MEMORY = {"name": "SharedMemoryConnector"}


def deploy_config(pipeline, connector, **settings):
    """`settings` apply to every stage."""
    stages = [
        {
            "stage_id": stage,
            "max_num_seqs": 16,
            "max_model_len": MAX_MODEL_LEN,
            "max_num_batched_tokens": 4096,
            "enforce_eager": True,
            "async_scheduling": False,
            "enable_prefix_caching": False,
            "load_format": "dummy",
            "default_sampling_params": {"temperature": 0.0, "max_tokens": 5},
            **({"input_connectors": {f"from_stage_{stage - 1}": "edge"}} if stage else {}),
            **settings,
        }
        for stage in range(STAGES[pipeline])
    ]
    common = {"async_chunk": False, "dtype": "float32", "distributed_executor_backend": "uni"}
    return {"pipeline": pipeline, **common, "connectors": {"edge": connector}, "stages": stages}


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

    def __init__(
        self, folder, name, pipeline, *flags, stage=None, by_handle=True, spawn=False, device="cpu", **options
    ):
        connector = mooncake(free_port()) if by_handle else SHARED_MEMORY
        deploy = folder / f"{name}.yaml"
        deploy.write_text(json.dumps(deploy_config(pipeline, connector, **options.pop("settings", {}))))
        role = () if stage is None else ("--standalone", "--stage-id", stage)
        arguments = ("--omni", "--deploy-config", deploy, *role, *flags)
        options.update(log=folder / f"{name}.log", device=device, env=variables(device, spawn))
        super().__init__(folder / "model", *arguments, defaults=False, **options)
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


def chat_audio(response):
    """The audio in an orchestrated pipeline's answer to a chat."""
    messages = [choice["message"] for choice in response.raise_for_status().json()["choices"]]
    [audio] = [message["audio"] for message in messages if message.get("audio")]
    return base64.b64decode(audio["data"])
