#!/usr/bin/env bash
# Runs one part of a Dynamo deployment whose workers use this connector. Give both workers the same secret:
#
#   export NIXL_CONNECTOR_SECRET=...   # made once, by `openssl rand -hex 32`
#   launch/dynamo.sh frontend [arguments of dynamo.frontend]
#   launch/dynamo.sh prefill MODEL [arguments of dynamo.vllm]
#   launch/dynamo.sh decode MODEL [arguments of dynamo.vllm]
#
#   ADDRESS                where other hosts reach this one (default: its first address)
#   SIDE_CHANNEL_PORT      plus one for each further DP rank (default: 5600 for prefill, 5700 for decode)
#   EXTRA_CONFIG           the connector's settings, as a JSON object
#   DYN_SYSTEM_PORT        a worker's /metrics and /engine routes (default: 8100 for prefill, 8200 for decode)
#   DYN_DISCOVERY_BACKEND  how the parts find each other (default: file, which does for one host)
#
# docs/dynamo.md says how far this has been tested.
set -euo pipefail
usage="usage: dynamo.sh frontend [arguments] | dynamo.sh prefill|decode MODEL [arguments]"
export DYN_DISCOVERY_BACKEND=${DYN_DISCOVERY_BACKEND:-file}
case ${1:-} in
frontend) exec python3 -m dynamo.frontend "${@:2}" ;;
prefill) role=kv_producer system_port=8100 side_channel_port=5600 ;;
decode) role=kv_consumer system_port=8200 side_channel_port=5700 ;;
*) echo "$usage" >&2; exit 2 ;;
esac
model=${2:?$usage}
: "${NIXL_CONNECTOR_SECRET:?export the same secret for every worker; make one with: openssl rand -hex 32}"
address=${ADDRESS:-$(hostname -I | cut -d' ' -f1)}
: "${address:?found no address for this host; set ADDRESS}"

export VLLM_NIXL_SIDE_CHANNEL_HOST=$address
export VLLM_NIXL_SIDE_CHANNEL_PORT=${SIDE_CHANNEL_PORT:-$side_channel_port}
export DYN_SYSTEM_PORT=${DYN_SYSTEM_PORT:-$system_port}
exec python3 -m dynamo.vllm --model "$model" --disaggregation-mode "$1" --kv-transfer-config '{
    "kv_connector": "NixlConnector",
    "kv_connector_module_path": "nixl_connector",
    "kv_role": "'"$role"'",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": '"${EXTRA_CONFIG:-"{}"}"'
}' "${@:3}"
