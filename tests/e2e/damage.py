"""Makes running servers damage the KV of each prompt that has enough blocks, in its third block."""

import httpx

from tests.e2e import checks
from tests.e2e.pair import ask_all

ARGUMENTS = ("--worker-extension-cls", "tests.e2e.damage.Damage")
POSITION = 2


def _misread(blocks):
    blocks[POSITION] = blocks[POSITION - 1]


def _swap(blocks):
    blocks[POSITION], blocks[POSITION - 1] = blocks[POSITION - 1], blocks[POSITION]


def _flip_a_bit(layers):
    import torch

    layers[-1][0][0, -1, 0].view(torch.uint8)[0] ^= 1


IN_THE_MAPPING = {"a misread block": _misread, "swapped blocks": _swap}
"""Each changes the list of the prefill server's blocks that the connector moves."""
ON_ARRIVAL = {
    "a block left out": lambda layers: [page.zero_() for layer in layers for page in layer],
    "one layer": lambda layers: [page.zero_() for page in layers[1]],
    "one head": lambda layers: layers[0][0][:, 0].zero_(),
    "one bit": _flip_a_bit,
}
"""Each gets one block's pages of each layer, by kernel block, head and token. It needs the check on."""
KINDS = (*IN_THE_MAPPING, *ON_ARRIVAL)


def _source_tables(metadata):
    """Mooncake's prefill side names the blocks to write. Any other decode side names those to read."""
    if "Nixl" in type(metadata).__name__:
        return [table for load in metadata.reqs_to_recv.values() for table in load.remote.block_ids]
    if hasattr(metadata, "reqs_to_recv"):
        return [table for _, tables in metadata.reqs_to_send.values() for table in tables]
    return [table for load in metadata.requests.values() for table in load.remote_block_ids]


class Damage:
    """vLLM mixes it into each worker's class."""

    def damage_loads(self, kind):
        if not hasattr(self, "kind_of_damage"):
            self._wrap_connector()
        self.kind_of_damage = kind

    def _wrap_connector(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        connector, loads = get_kv_transfer_group(), {}
        report = "get_transfer_results" if hasattr(connector, "get_transfer_results") else "get_finished"
        bind, finish = connector.bind_connector_metadata, getattr(connector, report)

        def bind_wrongly(metadata):
            for table in _source_tables(metadata) if self.kind_of_damage in IN_THE_MAPPING else ():
                if len(table) > POSITION:
                    IN_THE_MAPPING[self.kind_of_damage](table)
            _, orders, _ = vars(metadata).get("kv_patches_checksum_orders", ((), (), {}))
            loads.update({name: groups[0] for _, name, _, groups in orders})
            bind(metadata)

        def finish_wrongly(finished):
            results = finish(finished)
            for name in (results[1] if isinstance(results, tuple) else results.finished_recving) or ():
                _, span, _, table = loads.pop(name, (0, 0, 0, ()))
                if self.kind_of_damage in ON_ARRIVAL and len(table) > POSITION and self.rank == 0:
                    ON_ARRIVAL[self.kind_of_damage](self._pages(table[POSITION], span))
            return results

        connector.bind_connector_metadata = bind_wrongly
        setattr(connector, report, finish_wrongly)

    def _pages(self, block, span):
        from kv_patches.transfer.checksum import pages, releases

        config, caches = self.vllm_config, self.model_runner.kv_cache_config
        modules, count = config.compilation_config.static_forward_context, caches.num_blocks
        layers = [releases.bound_cache(modules[name]) for name in caches.kv_cache_groups[0].layer_names]
        share = releases.place(config).share(config.parallel_config.decode_context_parallel_size)
        return [
            [part.pages[block] for part in pages.attention_parts(each, count, span, share)] for each in layers
        ]


def start(kind, *servers):
    """With "none" it ends."""
    for server in servers:
        call = {"method": "damage_loads", "args": [kind]}
        httpx.post(f"{server.url}/collective_rpc", json=call, timeout=60, trust_env=False).raise_for_status()


def assert_each_kind_is_caught(pair, prompts, expected, *arguments, size):
    """For a pair with `enforce` and the policy `recompute`. `size` is its largest block.

    `expected` is None for a model whose answers depend on where they are computed.
    """

    def counts():
        metrics = pair.decode.metrics()
        return [metrics[f"kv_patches_{name}_loads_total"] for name in ("checked", "corrupt", "unchecked")]

    def ask(prompt, tokens):
        [answer] = ask_all(pair.complete, [prompt])
        assert answer.tokens and tokens in (None, answer.tokens)

    sound, damaged = list(zip(prompts, expected or [None] * len(prompts), strict=True)), len(KINDS)
    for prompt, tokens in sound[damaged:]:
        ask(prompt, tokens)
    assert counts() == [len(prompts) - damaged, 0, 0]
    for at, kind in enumerate(KINDS):
        start(kind, *pair.servers)
        ask(*sound[at])
        assert counts()[1:] == [2 * at + 1, 0], kind
        lengths = f"{POSITION * size} {(POSITION + 1) * size + 1}"
        code, report = checks.run_probe(*pair.servers, *arguments, "--lengths", lengths)
        assert (code, [each["result"] for each in report["prompts"]]) == (1, ["sound", "failed"]), kind
    checks.assert_alive_and_drained(*pair.servers)
