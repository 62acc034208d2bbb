"""Plan a run on the local engine."""

import os

from rl_train_slime.engines import loopback
from rl_train_slime.engines.machine import gpu_count
from rl_train_slime.engines.plan import Plan
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.critic import Critic

TRAINER = "rl_train_slime.engines.local.train"
# As --standalone, which would give the host's name.
ON_LOOPBACK = ("--rdzv-backend=c10d", f"--rdzv-endpoint={loopback.LOOPBACK}:0", f"--local-addr={loopback.LOOPBACK}")


def gpus_used(recipe: Recipe) -> int:
    if recipe.local.device == "auto":
        return min(recipe.gpus.train, gpu_count())
    return recipe.gpus.train if recipe.local.device == "cuda" else 0


def uses_vllm(recipe: Recipe) -> bool:
    return recipe.local.vllm and gpus_used(recipe) > 0


def is_sharded(recipe: Recipe) -> bool:
    return recipe.local.shard and gpus_used(recipe) > 1


def problems(recipe: Recipe) -> list[str]:
    found = [f"slime.{flag} is a flag for slime, which the local engine would ignore." for flag in recipe.slime]
    if recipe.ray.address:
        found.append("ray.address is set, but the local engine does not use Ray.")
    if recipe.train.asynchronous:
        found.append("train.asynchronous needs engine=slime: the local engine generates and trains with one model.")
    if recipe.train.importance_correction:
        found.append(
            "train.importance_correction needs engine=slime: the local engine keeps no sampler's probabilities."
        )
    if recipe.train.algorithm == "ppo" or recipe.critic != Critic():
        found.append("PPO and its critic keys need engine=slime: the local engine has no critic.")
    if recipe.local.shard and (recipe.local.lora_rank or not recipe.local.vllm):
        found.append(
            "local.shard needs local.vllm=true, or each token would wait for the weights to be gathered, and "
            "local.lora_rank=0. Change those, or set local.shard=false."
        )
    gpus = gpus_used(recipe)
    per_optimizer_step = recipe.answers_per_step // recipe.train.optimizer_steps
    if gpus and per_optimizer_step % gpus:
        found.append(
            f"An optimizer step's {per_optimizer_step} answers cannot be shared equally by {gpus} GPUs. "
            "Change gpus.train, rollout.prompts or rollout.samples."
        )
    return found


def make_plan(recipe: Recipe, model: str, python: str) -> Plan:
    gpus = gpus_used(recipe)
    trainer = ["-m", TRAINER, str(recipe.run_dir), model, "cuda" if gpus else "cpu"]
    if gpus > 1:
        trainer = ["-m", "torch.distributed.run", *ON_LOOPBACK, f"--nproc-per-node={gpus}", *trainer]
    env = {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_PROJECT": recipe.run.wandb_project}
    env["WANDB_DIR"] = str(recipe.run_dir)
    if uses_vllm(recipe):
        env["VLLM_NO_USAGE_STATS"] = "1"
    if not gpus:
        env["CUDA_VISIBLE_DEVICES"] = ""
    env |= _loopback_variables(recipe) if gpus > 1 or uses_vllm(recipe) else recipe.env
    return Plan(argv=[python, "-P", *trainer], env=env, run_dir=str(recipe.run_dir), notes=_notes(recipe))


def _loopback_variables(recipe: Recipe) -> dict[str, str]:
    """Those for processes that call each other, and the recipe's own."""
    paths = filter(None, [str(loopback.SITE), (os.environ | recipe.env).get("PYTHONPATH")])
    ours = loopback.TORCH_VARIABLES | {"VLLM_HOST_IP": loopback.LOOPBACK}
    return ours | recipe.env | {"PYTHONPATH": os.pathsep.join(paths)}


def _notes(recipe: Recipe) -> list[str]:
    gpus, local = gpus_used(recipe), recipe.local
    weights = f"LoRA adapters of rank {local.lora_rank}" if local.lora_rank else "every weight"
    sharing = ", which share one copy" if is_sharded(recipe) else ""
    notes = [f"TRL trains {weights} on {f'{gpus} GPU(s)' if gpus else 'the CPU'}{sharing}."]
    if local.vllm:
        notes.append("vLLM generates beside each trainer." if gpus else "vLLM needs a GPU, so transformers generates.")
    return notes
