#!/bin/bash
#SBATCH --job-name=glm4-kodcode
#SBATCH --time=12:00:00
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --mem=0
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --exclusive

# Written by rl-train plan --slurm. Submit it with sbatch, whose own options override those above.

set -euo pipefail
cd -- /srv/example
run_dir=/srv/example/cluster-run
most_requeues=20
launch=(
  run
  glm4-kodcode
  'data.train=bundled:train'
  'data.eval=bundled:eval'
  'gpus.nodes=2'
  'gpus.train=8'
  'gpus.rollout=8'
  'slurm.time=12:00:00'
  'run.dir=cluster-run'
  'run.dir=/srv/example/cluster-run'
  'ray.address=http://127.0.0.1:8265'
)
step=(
  --overlap
  '--export=ALL'
  '--cpu-bind=none'
  '--kill-on-bad-exit=1'
  --unbuffered
)
python=(
  /srv/example/.venv/bin/python
  -P
)
nodes=2
ray_port=6379
dashboard='http://127.0.0.1:8265'
reward_port=''
ray_head=(
  start
  --head
  --block
  --disable-usage-stats
  '--dashboard-host=127.0.0.1'
  '--dashboard-port=8265'
  '--port=6379'
  '--num-gpus=8'
  '--num-cpus=19'
  '--dashboard-agent-listen-port=0'
  '--min-worker-port=0'
  '--max-worker-port=0'
)
ray_worker=(
  start
  --block
  --disable-usage-stats
  '--num-gpus=8'
  '--num-cpus=19'
  '--dashboard-agent-listen-port=0'
  '--min-worker-port=0'
  '--max-worker-port=0'
)

requeues=${SLURM_RESTART_COUNT:-0}
services=()
count_nodes=() # Set once a cluster is up.

say() { printf 'rl-train: %s\n' "$*" >&2; }

job_field() { scontrol show job "$SLURM_JOB_ID" | grep -o " $1=[^ ]*" | sed -n '1s/.*=//p'; }

saves() { ls -A -- "$run_dir/checkpoints" 2>/dev/null || true; }

# Slurm then stops every step with SIGTERM, and later starts this script again, which resumes the run.
requeue() {
  # A job that is not running has been cancelled, or Slurm has requeued it already.
  [[ $(job_field JobState) == RUNNING ]] || return 0
  if ((requeues >= most_requeues)); then
    say "$1, and slurm.requeues ($most_requeues) is used up. Submit this script again to resume."
    return 0
  fi
  say "$1. Requeue $((requeues + 1)) of $most_requeues follows."
  if [[ $(saves) == "$saves_at_start" ]]; then
    say "Nothing was saved this time. If that repeats, raise slurm.time or lower train.save_every."
  fi
  scontrol requeue "$SLURM_JOB_ID" || say "Slurm refused to requeue. Submit this script again to resume."
}

services_run() {
  local service
  for service in "${services[@]}"; do kill -0 "$service" 2>/dev/null || return 1; done
}

# Pre-emption with a grace time stops only the steps, and Slurm does not requeue a job that then ends by itself.
fail() {
  if [[ $(job_field PreemptTime) == [0-9]* ]]; then
    requeue "The job is being pre-empted"
  elif ((${#count_nodes[@]})) && [[ $(job_field JobState) == RUNNING ]]; then
    # Ray misses a failed node minutes before Slurm does.
    if ! services_run || ! timeout 120 "${count_nodes[@]}"; then requeue "Ray has lost a node"; fi
  fi
  exit "$1"
}

# Wait for the latest background step. bash runs no trap while a command is in the foreground.
await() {
  local awaited=$!
  while kill -0 "$awaited" 2>/dev/null; do
    if ! services_run; then
      say "Ray has stopped on a node."
      fail 1
    fi
    sleep 1 || true
  done
  wait "$awaited" || fail $?
}

if ((requeues > most_requeues)); then
  say "The job has been requeued more than slurm.requeues ($most_requeues) times. Submit this script again to resume."
  exit 1
fi
saves_at_start=$(saves)
trap 'requeue "The job is about to lose its nodes"' USR1
trap 'services=()' TERM # The steps have the signal too, and the launcher is left to stop in order.
head_node=$SLURMD_NODENAME
on_head=(srun --nodes=1 --ntasks=1 "--nodelist=$head_node" "${step[@]}")

if ((SLURM_JOB_NUM_NODES != nodes)); then
  say "The job has $SLURM_JOB_NUM_NODES nodes, and gpus.nodes is $nodes. Change that key, and write the script again."
  exit 1
fi
on_workers=(srun "--nodes=$((nodes - 1))" "--ntasks=$((nodes - 1))" "--exclude=$head_node" "${step[@]}")

# Tokens reach the nodes in the environment, which other users cannot read.
new_token() { od -An -N32 -tx1 /dev/urandom | tr -d ' \n'; }
RAY_AUTH_TOKEN=$(new_token)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
unset RAY_ADDRESS

# A worker looks the head up, because a machine's own name often resolves to loopback.
head_name=$(scontrol show node "$head_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
head_address=$(srun --overlap --nodes=1 --ntasks=1 "--exclude=$head_node" getent ahostsv4 "$head_name" |
  sed -n '1s/ .*//p') || {
  say "The workers cannot find an IPv4 address for $head_name."
  fail 1
}
if [[ $reward_port ]]; then
  export RL_TRAIN_TOKEN=${RL_TRAIN_TOKEN:-$(new_token)}
  launch+=("env.CODERM_URL=http://$head_address:$reward_port")
fi

ray_folder=$(mktemp --dry-run "/tmp/rl-ray-$SLURM_JOB_ID-XXXXXX")
say "Starting Ray's head on $head_node ($head_address), and $((nodes - 1)) worker(s). Their logs go to $ray_folder"
ray=("${python[@]}" -m rl_train_slime.launch.ray_node "$head_address:$ray_port")
"${on_head[@]}" "${ray[@]}" "${ray_head[@]}" "--temp-dir=$ray_folder" &
services+=($!)
"${on_workers[@]}" "${ray[@]}" "${ray_worker[@]}" &
services+=($!)
wait_for_nodes=("${on_head[@]}" "${python[@]}" -m rl_train_slime.launch.dashboard "$dashboard" "$nodes")
"${wait_for_nodes[@]}" &
await
count_nodes=("${wait_for_nodes[@]}")

"${on_head[@]}" "${python[@]}" -m rl_train_slime "${launch[@]}" &
await
