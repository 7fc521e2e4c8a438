#!/usr/bin/env bash
# Runs one engine of a fleet. Start it on each host, all with the same secret, then a router anywhere:
#
#   export NIXL_CONNECTOR_SECRET=...   # made once, by `openssl rand -hex 32`
#   launch/several-hosts.sh prefill MODEL [vLLM arguments]                 # on 10.0.0.1
#   launch/several-hosts.sh decode MODEL [vLLM arguments]                  # on 10.0.0.2
#   nixl-connector route --prefill 10.0.0.1:8100 --decode 10.0.0.2:8200
#
#   ADDRESS            where other hosts reach this one (default: its first address)
#   PORT               the engine's HTTP port (default: 8100 for prefill, 8200 for decode)
#   SIDE_CHANNEL_PORT  plus one for each further DP rank (default: 5600 for prefill, 5700 for decode)
#   EXTRA_CONFIG       the connector's settings, as a JSON object
#
# After SIGTERM the engine finishes its requests, for at most 300 s unless you give a --shutdown-timeout.
# docs/support.md says how far this has been tested.
set -euo pipefail
usage="usage: several-hosts.sh prefill|decode MODEL [vLLM arguments]"
case ${1:-} in
prefill) role=kv_producer port=8100 side_channel_port=5600 ;;
decode) role=kv_consumer port=8200 side_channel_port=5700 ;;
*) echo "$usage" >&2; exit 2 ;;
esac
model=${2:?$usage}
: "${NIXL_CONNECTOR_SECRET:?export the same secret on every host; make one with: openssl rand -hex 32}"
address=${ADDRESS:-$(hostname -I | cut -d' ' -f1)}
: "${address:?found no address for this host; set ADDRESS}"

export VLLM_NIXL_SIDE_CHANNEL_HOST=$address
export VLLM_NIXL_SIDE_CHANNEL_PORT=${SIDE_CHANNEL_PORT:-$side_channel_port}
echo "$1 engine at $address, port ${PORT:-$port}" >&2
exec vllm serve "$model" --host "$address" --port "${PORT:-$port}" --shutdown-timeout 300 --kv-transfer-config '{
    "kv_connector": "NixlConnector",
    "kv_connector_module_path": "nixl_connector",
    "kv_role": "'"$role"'",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": '"${EXTRA_CONFIG:-"{}"}"'
}' "${@:3}"
