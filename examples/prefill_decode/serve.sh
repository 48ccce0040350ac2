#!/usr/bin/env bash
# A patched prefill server, a patched decode server and a front for them, on CPU. `make example` runs it.
# CONNECTOR=mooncake puts proxy.py in front, and CONNECTOR=nixl puts vllm-router there.
# The HTTP ports are on loopback. Mooncake and its bootstrap port listen on every interface.
set -eu
model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
connector=$(tr -d '[:space:]' <<<"${CONNECTOR:-mooncake}" | tr '[:upper:]' '[:lower:]')
port=${PORT:-8000}
prefill=http://127.0.0.1:$((port + 1)) decode=http://127.0.0.1:$((port + 2))

export KV_PATCHES=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
# The CPU platform of tests/e2e/cpu_platform. Leave these out on a GPU.
export TORCH_CPU_PLATFORM=1 TORCH_COMPILE_DISABLE=1 TORCHDYNAMO_DISABLE=1 HUMMING_DISABLE_PARALLEL_BUILD=1
export VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1

trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

serve() {
  exec vllm serve "$model" --host 127.0.0.1 --port "$2" --dtype float32 --enforce-eager --block-size 32 \
    --max-model-len 2048 --kv-cache-memory-bytes 536870912 \
    --kv-transfer-config '{"kv_role": "'"$1"'", '"$settings"'}'
}

case ${connector%connector} in
mooncake)
  settings='"kv_connector": "MooncakeConnector", "kv_connector_extra_config": {"mooncake_protocol": "tcp"}'
  export VLLM_MOONCAKE_BOOTSTRAP_PORT=$((port + 3)) MC_FORCE_TCP=1
  serve kv_producer $((port + 1)) &
  serve kv_consumer $((port + 2)) &
  python "$(dirname "$0")/proxy.py" --port "$port" --prefill "$prefill" --decode "$decode" \
    --bootstrap "http://127.0.0.1:$VLLM_MOONCAKE_BOOTSTRAP_PORT" &
  ;;
nixl)
  settings='"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"'
  export UCX_TLS=tcp UCX_NET_DEVICES=lo VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1
  VLLM_NIXL_SIDE_CHANNEL_PORT=$((port + 3)) serve kv_producer $((port + 1)) &
  VLLM_NIXL_SIDE_CHANNEL_PORT=$((port + 4)) serve kv_consumer $((port + 2)) &
  vllm-router --host 127.0.0.1 --port "$port" --prometheus-host 127.0.0.1 --prometheus-port $((port + 5)) \
    --vllm-pd-disaggregation --kv-connector nixl --prefill "$prefill" --decode "$decode" \
    --worker-startup-check-interval 2 &
  ;;
*)
  trap - EXIT
  echo "CONNECTOR must be mooncake or nixl, not '$CONNECTOR'" >&2
  exit 2
  ;;
esac
# If one of the three ends, so do the others.
wait -n
