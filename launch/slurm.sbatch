#!/usr/bin/env bash
#SBATCH --job-name=nixl-connector
#SBATCH --nodes=2
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:TERM@120
#
# One engine on each node, over all the node's GPUs, and the router on the first node's port 8000.
# Submit it from the clone's root, with vllm and nixl-connector on PATH:
#
#   [PREFILL_NODES=1] sbatch --nodes=4 --gpus-per-node=8 launch/slurm.sbatch MODEL [vLLM arguments]
#
# Two minutes before its time limit, or on `scancel --batch --signal=TERM JOB`, it finishes its requests and ends.
# docs/support.md says how far this has been tested.
set -euo pipefail
model=${1:?usage: sbatch launch/slurm.sbatch MODEL [vLLM arguments]}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
prefill_nodes=${PREFILL_NODES:-$((${#nodes[@]} / 2))}
if ((prefill_nodes < 1 || prefill_nodes >= ${#nodes[@]})); then
    echo "each side needs a node: this job has ${#nodes[@]}, and $prefill_nodes would prefill" >&2
    exit 2
fi

# srun hands the environment to each step, so the secret is on no command line.
export NIXL_CONNECTOR_SECRET=${NIXL_CONNECTOR_SECRET:-$(openssl rand -hex 32)}
engines=()
for index in "${!nodes[@]}"; do
    node=${nodes[index]}
    if ((index < prefill_nodes)); then side=prefill; else side=decode; fi
    address=$(getent ahostsv4 "$node" | awk '$1 !~ /^127\./ && !found++ {print $1}')
    # Many hosts know their own name only as a loopback address. A node then names itself.
    [[ -n $address ]] || address=$(srun --nodes=1 --ntasks=1 --nodelist="$node" hostname -I | cut -d' ' -f1)
    # RDMA pins memory, so the login node's memlock limit must not follow the job.
    ADDRESS=$address PORT=8100 srun --nodes=1 --ntasks=1 --nodelist="$node" --export=ALL --propagate=NONE \
        --output="nixl-connector-%j-$side-$node.log" launch/several-hosts.sh "$side" "$model" \
        --tensor-parallel-size "$SLURM_GPUS_ON_NODE" "${@:2}" &
    engines+=("--$side" "$address:8100")
done
nixl-connector route "${engines[@]}" --host 0.0.0.0 --port 8000 --shutdown-timeout 110 &
router=$!
# Every request passes through the router, so the engines are idle once it has ended.
trap 'kill "$router"; wait "$router"; exit 0' TERM

wait -n # The job ends when any of them does, and Slurm stops the rest.
