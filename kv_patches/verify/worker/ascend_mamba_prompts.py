from kv_patches.verify import Fault, NotApplicable
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.handoff.ascend import AscendScheduling

_PROMPT = range(10, 19)
_LAYERWISE = "MooncakeLayerwiseConnector"


def _cuts_twice(name: str) -> bool:
    """The cache has attention layers alone, since the fault needs only the connector's cut and a hit."""
    prefill = AscendScheduling(name, "kv_producer", engine.Setup(async_scheduling=False, prefix_caching=True))
    if not hasattr(prefill.half, "need_truncate"):
        return False
    prefill.half.need_truncate = True
    prefill.scheduler.kv_cache_config.hash_block_size = (
        prefill.setup.block_size
    )  # As 0.35's engine core does.
    params = {"do_remote_decode": True}
    if name == _LAYERWISE:
        decode = AscendScheduling(name, "kv_consumer")
        decode.send(list(_PROMPT[:-1]), {"do_remote_prefill": True, "metaserver": "scripted"})
        decode.half.executor.shutdown()
        params = decode.half._access_metaserver.call_args.kwargs["message"]
    for turn in ("first", "second"):
        request = prefill.add_request(
            turn, _PROMPT, sampling={"extra_args": {"kv_transfer_params": dict(params)}}
        )
        try:
            prefill.run_steps()
        except AssertionError:
            raise Fault(
                f"a prompt came a second time to {name}, and the engine died at an assertion"
            ) from None
        if not request.is_finished() or request.num_prompt_tokens != len(_PROMPT) - 1:
            raise Fault(f"with {name}, the {turn} request was not computed without its last token")
    return True


def reproduce() -> str:
    if not sum(map(_cuts_twice, ("MooncakeConnectorV1", _LAYERWISE))):
        raise NotApplicable("this release's connectors cut no prompt")
    return "a prompt of two blocks and one token was handed off twice"
