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
