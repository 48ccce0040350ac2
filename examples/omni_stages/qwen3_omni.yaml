# Qwen3-Omni as standalone stages, each server with a device of its own. No trained model has run with it.
# Across machines, set `host` to each server's own address (such as $POD_IP), and give the talkers and
# the vocoders --allowed-senders.
pipeline: qwen3_omni_moe
async_chunk: false

connectors:
  mooncake:
    name: MooncakeTransferEngineConnector
    extra:
      host: 127.0.0.1
      zmq_port: $CONNECTOR_PORT
      protocol: tcp
      memory_pool_size: 1073741824

stages:
  - stage_id: 0
    max_num_batched_tokens: 32768
    enable_prefix_caching: false
    default_sampling_params: {temperature: 0.0, max_tokens: 2048}

  - stage_id: 1
    max_num_batched_tokens: 32768
    enable_prefix_caching: false
    input_connectors: {from_stage_0: mooncake}
    default_sampling_params: {temperature: 0.9, top_k: 50, max_tokens: 4096, repetition_penalty: 1.05}

  - stage_id: 2
    max_num_batched_tokens: 65536
    enable_prefix_caching: false
    enable_chunked_prefill: false
    async_scheduling: false
    input_connectors: {from_stage_1: mooncake}
    default_sampling_params: {temperature: 0.0, max_tokens: 65536}
