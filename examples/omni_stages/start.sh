#!/usr/bin/env bash
# Starts a pipeline's stages as standalone servers on this machine, and the coordinator in front.
#
#   start.sh MODEL DEPLOY_CONFIG SERVERS_OF_STAGE_0 SERVERS_OF_STAGE_1 [...] [-- VLLM_SERVE_FLAGS]
#   start.sh Qwen/Qwen3-Omni-30B-A3B-Instruct qwen3_omni.yaml 2 1 1
#
# The coordinator listens on PORT (8000), and the Nth server on PORT+N. That server gets device N-1
# through DEVICE_VARIABLE (CUDA_VISIBLE_DEVICES), and PORT+100+N as $CONNECTOR_PORT, for the deploy
# config. When any process ends, the others are stopped.
set -euo pipefail

usage() {
  sed -n '2,5s/^# \?//p' "$0" >&2
  exit 2
}

[ $# -ge 4 ] || usage
model=$1 deploy=$2 counts=()
shift 2
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  [[ $1 =~ ^[1-9][0-9]*$ ]] || usage
  counts+=("$1")
  shift
done
[ ${#counts[@]} -ge 2 ] || usage
[ $# -eq 0 ] || shift

port=${PORT:-8000}
export KV_PATCHES=${KV_PATCHES:-1} VLLM_OMNI_INPUT_WAIT_TIMEOUT_S=${VLLM_OMNI_INPUT_WAIT_TIMEOUT_S:-15}
started=() stages=() n=0
trap 'kill "${started[@]}" 2>/dev/null || true; wait' EXIT

for stage in "${!counts[@]}"; do
  urls=()
  for _ in $(seq "${counts[stage]}"); do
    n=$((n + 1))
    env "${DEVICE_VARIABLE:-CUDA_VISIBLE_DEVICES}=$((n - 1))" CONNECTOR_PORT=$((port + 100 + n)) \
      vllm serve "$model" --omni --deploy-config "$deploy" --standalone --stage-id "$stage" \
      --host 127.0.0.1 --port $((port + n)) "$@" &
    started+=($!)
    urls+=("http://127.0.0.1:$((port + n))")
  done
  stages+=(--stage "${urls[*]}")
done

for server in $(seq "$n"); do
  until curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$((port + server))/health"; do
    for process in "${started[@]}"; do
      kill -0 "$process" 2>/dev/null || { echo "a server ended during start-up" >&2; exit 1; }
    done
    sleep 1
  done
done

python "$(dirname "$0")/coordinator.py" --port "$port" "${stages[@]}" &
started+=($!)
wait -n
