"""Requests that differ only in their adapter, image or salt share a real LMCache server or Mooncake store."""

import contextlib
import json
from types import SimpleNamespace

import httpx
import pytest

pytest.importorskip("vllm")

import numpy as np
from safetensors.numpy import save_file

from tests.e2e import checks, tiny_model, tiny_vision_model
from tests.e2e.server import FORK, MODEL_NAME, Server, running
from tests.e2e.store import CacheServer, Master, lmcache_connector, store_connector, transfer_config

WORDS = [f"t{token}" for token in range(10, 110)]
CAT, DOG = 1, 2
REQUESTS = {
    "plain": {},
    "red": {"model": "red"},
    "blue": {"model": "blue"},
    "cat": {"image": CAT},
    "dog": {"image": DOG},
    "red cat": {"model": "red", "image": CAT},
    "blue cat": {"model": "blue", "image": CAT},
    "blue dog": {"model": "blue", "image": DOG},
    "salt that is an adapter's name": {"cache_salt": "red"},
}


def write_adapter(folder, seed):
    """It changes every layer's keys and values."""
    random, targets = np.random.default_rng(seed), ["k_proj", "v_proj"]
    shapes = {"lora_A": (8, tiny_model.HIDDEN), "lora_B": (tiny_model.HIDDEN // 2, 8)}
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.{half}.weight": (
            random.normal(0, 0.2, shape).astype("float32")
        )
        for layer in range(tiny_model.LAYERS)
        for target in targets
        for half, shape in shapes.items()
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def post(server, path, **body):
    response = httpx.post(server.url + path, json=body, timeout=120, trust_env=False, verify=False)
    return response.raise_for_status()


def answer(server, image=None, model=MODEL_NAME, **fields):
    """The tokens, and their logprobs, which show even one wrong block of a long prompt."""
    content = [tiny_vision_model.image(image)] if image else []
    content.append({"type": "text", "text": " ".join(WORDS)})
    fields |= {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": True}
    messages = [{"role": "user", "content": content}]
    [choice] = post(server, "/v1/chat/completions", model=model, messages=messages, **fields).json()[
        "choices"
    ]
    return [
        (each["token"], pytest.approx(each["logprob"], abs=1e-3)) for each in choice["logprobs"]["content"]
    ]


def ask(server, right, **request):
    """Whether the answer is `right`, and how many tokens were loaded for it. Its saves have ended."""
    before = checks.loaded_tokens(server)
    is_right = [(token, logprob.expected) for token, logprob in answer(server, **request)] == right
    server.wait_until_empty()
    return is_right, checks.loaded_tokens(server) - before


@pytest.fixture(scope="module")
def site(tmp_path_factory, device, logs):
    """Makes servers with both adapters, and has the answers of a stock one with no cache of any kind."""
    folder = tmp_path_factory.mktemp("identity")
    model = tiny_vision_model.write(tmp_path_factory.mktemp("vision"))
    red, blue = write_adapter(folder / "red", 1), write_adapter(folder / "blue", 2)
    common = (*tiny_vision_model.ARGUMENTS, "--no-enable-prefix-caching", "--enable-lora")
    common += ("--max-lora-rank", 8, "--lora-modules", f"red={red}", f"blue={blue}")

    def server(name, patches, *arguments, **variables):
        env = {**FORK, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", **variables}
        log = logs / f"identity-{name}-{patches}.log"
        return Server(model, *common, *arguments, log=log, patches=patches, device=device, env=env)

    with running(server("alone", "0")) as [alone]:
        right = {name: answer(alone, **request) for name, request in REQUESTS.items()}
    assert len({str(each) for each in right.values()}) == len(REQUESTS) - 1  # A salt changes no answer.
    return SimpleNamespace(server=server, right=right, blue=blue)


@contextlib.contextmanager
def sharing(kind, site, patches, device, logs, *arguments, count=1):
    """Servers that have one empty cache."""
    log = logs / f"identity-{kind}-cache-{patches}.log"
    with running(CacheServer(log, device) if kind == "lmcache" else Master(log)) as [cache]:
        servers = [
            site.server(
                f"{kind}-{count}-{number}",
                patches,
                *transfer_config(lmcache_connector(cache) if kind == "lmcache" else store_connector()),
                *arguments,
                **vars(cache).get("variables", {}),
            )
            for number in range(count)
        ]
        with running(*servers):
            yield servers
            checks.assert_alive_and_drained(*servers)


@pytest.mark.parametrize("kind", ["lmcache", "mooncake"])
def test_each_request_loads_its_own_kv_and_no_others(kind, site, device, logs):
    if kind == "lmcache":
        pytest.importorskip("lmcache")

    def results(patches):
        with sharing(kind, site, patches, device, logs) as [server]:
            found = {
                (name, time): ask(server, site.right[name], **request)
                for time in ("first", "again")
                for name, request in REQUESTS.items()
            }
            post(server, "/v1/unload_lora_adapter", lora_name="red")
            post(server, "/v1/load_lora_adapter", lora_name="red", lora_path=str(site.blue))
            return found | {("red with other weights", "first"): ask(server, site.right["blue"], model="red")}

    stock, patched = results("0"), results("1")
    assert not all(is_right for is_right, _ in stock.values())
    assert [case for case, (is_right, _) in patched.items() if not is_right] == []
    assert not any(loaded for (_, time), (_, loaded) in patched.items() if time == "first")
    for name, request in REQUESTS.items():
        assert patched[name, "again"][1] == stock[name, "again"][1] == (128 if "image" in request else 96)


@pytest.mark.parametrize(("patches", "is_right"), [("0", False), ("1", True)], ids=["stock", "patched"])
def test_two_servers_that_number_their_images_do_not_share_a_key(patches, is_right, site, device, logs):
    with sharing("mooncake", site, patches, device, logs, "--mm-processor-cache-gb", 0, count=2) as servers:
        assert ask(servers[0], site.right["cat"], image=CAT) == (True, 0)
        assert ask(servers[1], site.right["dog"], image=DOG)[0] == is_right
