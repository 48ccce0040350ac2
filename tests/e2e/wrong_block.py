"""Makes a running server's connector move one wrong block of each prompt that has enough of them."""

import httpx

ARGUMENTS = ("--worker-extension-cls", "tests.e2e.wrong_block.WrongBlock")
POSITION = 2


def _misplace(groups):
    """The block before it is moved twice."""
    for blocks in groups:
        if len(blocks) > POSITION:
            blocks[POSITION] = blocks[POSITION - 1]


class WrongBlock:
    """vLLM mixes it into each worker's class."""

    def move_wrong_blocks(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        connector = get_kv_transfer_group()
        bind = connector.bind_connector_metadata

        def bind_wrongly(metadata):
            # NIXL's decode side names the blocks to read, and Mooncake's prefill side those to write.
            if "Nixl" in type(metadata).__name__:
                for load in metadata.reqs_to_recv.values():
                    _misplace(load.remote.block_ids)
            else:
                for _, groups in metadata.reqs_to_send.values():
                    _misplace(groups)
            bind(metadata)

        connector.bind_connector_metadata = bind_wrongly


def start(*servers):
    for server in servers:
        call = {"method": "move_wrong_blocks"}
        httpx.post(f"{server.url}/collective_rpc", json=call, timeout=60, trust_env=False).raise_for_status()
