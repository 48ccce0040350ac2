#!/usr/bin/env bash
# A patched prefill server, a patched decode server and a proxy, on CPU. `make example` runs it.
# The HTTP ports are on loopback. Mooncake and its bootstrap port listen on every interface.
set -eu
model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
port=${PORT:-8000} prefill_port=$((${PORT:-8000} + 1)) decode_port=$((${PORT:-8000} + 2))

export KV_PATCHES=1
export VLLM_MOONCAKE_BOOTSTRAP_PORT=$((port + 3)) VLLM_HOST_IP=127.0.0.1 MC_FORCE_TCP=1 GLOO_SOCKET_IFNAME=lo
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
# The CPU platform of tests/e2e/cpu_platform. Leave these out on a GPU.
export TORCH_CPU_PLATFORM=1 TORCH_COMPILE_DISABLE=1 TORCHDYNAMO_DISABLE=1 HUMMING_DISABLE_PARALLEL_BUILD=1
export VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1

trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

serve() {
  exec vllm serve "$model" --host 127.0.0.1 --port "$2" --dtype float32 --enforce-eager --block-size 32 \
    --max-model-len 2048 --kv-cache-memory-bytes 536870912 --kv-transfer-config \
    '{"kv_connector": "MooncakeConnector", "kv_role": "'"$1"'",
      "kv_connector_extra_config": {"mooncake_protocol": "tcp"}}'
}
serve kv_producer "$prefill_port" &
serve kv_consumer "$decode_port" &
python "$(dirname "$0")/proxy.py" --port "$port" --prefill "http://127.0.0.1:$prefill_port" \
  --decode "http://127.0.0.1:$decode_port" --bootstrap "http://127.0.0.1:$VLLM_MOONCAKE_BOOTSTRAP_PORT" &
# If one of the three ends, so do the others.
wait -n
