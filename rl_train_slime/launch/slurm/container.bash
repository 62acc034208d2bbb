# Through env, because an image's own variables would win over exported ones.
python=(env "SLIME_HOME=${SLIME_HOME:-/root/slime}" "MEGATRON_HOME=${MEGATRON_HOME:-/root/Megatron-LM}" "${python[@]}")
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
mkdir -p -- "$run_dir" "$HF_HOME"
mounts=$PWD:$PWD,$run_dir:$run_dir,$HF_HOME:$HF_HOME$mounts
