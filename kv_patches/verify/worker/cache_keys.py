"""`ExampleConnector` keys its files by token ids, as LMCache keys its chunks, and needs no other package."""

import tempfile
from collections.abc import Callable
from typing import Any

from kv_patches.runtime import wrap
from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.server import adapters

PROMPT = list(range(1, 11))


def _with_one_cache_group(make: Callable[[engine.Setup], Any], setup: engine.Setup) -> Any:
    config = make(setup)
    config.scheduler_config.disable_hybrid_kv_cache_manager = True
    return config


def tokens_found(saved: dict[str, Any], asked: dict[str, Any]) -> int:
    """Each is more arguments of a request for `PROMPT`. One server saves the first, and another looks up."""
    with tempfile.TemporaryDirectory() as folder:
        transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
        extra = {"kv_connector_extra_config": {"shared_storage_path": folder}}
        setup = engine.Setup(max_loras=2, transfer=transfer | extra)
        with wrap(engine, "make_config", _with_one_cache_group):
            saver, reader = engine.make_scheduler(setup), engine.make_scheduler(setup)
        saver.add_request(engine.make_request(setup, "a", PROMPT, 1, **saved))
        [save] = saver.schedule().kv_connector_metadata.requests
        saver.connector._generate_foldername_debug(save.token_ids, save.mm_hashes, create_folder=True)
        request = engine.make_request(setup, "b", PROMPT, 1, **asked)
        return int(reader.connector.get_num_new_matched_tokens(request, 0)[0])


def reproduce() -> str:
    red, blue = ({"lora_request": adapters.request(number)} for number in (1, 2))
    if tokens := tokens_found(red, blue):
        raise Fault(f"a request was offered {tokens} tokens of another adapter's KV")
    if not tokens_found(red, red):
        raise Fault("a request with an adapter did not find its own KV")
    return "a request found its own adapter's KV in the cache, and not another's"
