#!/usr/bin/env bash
# Fills this host: half of its GPUs prefill, the others decode. Without enough GPUs, one engine a side.
#
#   [TP=1] launch/one-host.sh MODEL [options of `nixl-connector up`] [-- vLLM arguments]
#
# docs/support.md says how far this has been tested.
set -euo pipefail
model=${1:?usage: [TP=1] one-host.sh MODEL [options] [-- vLLM arguments]}
tp=${TP:-1}
[[ $tp =~ ^[1-9][0-9]*$ ]] || { echo "TP must be a whole number, not '$tp'" >&2; exit 2; }

visible=${CUDA_VISIBLE_DEVICES-$(nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null || true)}
engines=$(($(wc -w <<<"${visible//,/ }") / tp))
((engines >= 2)) || engines=2

exec nixl-connector up "$model" --prefill $((engines / 2)) --decode $((engines - engines / 2)) \
    --prefill-tp "$tp" --decode-tp "$tp" "${@:2}"
