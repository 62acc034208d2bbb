"""Plan a run on the local engine."""

from rl_train_slime.engines.machine import gpu_count
from rl_train_slime.engines.plan import Plan
from rl_train_slime.recipes import Recipe

TRAINER = "rl_train_slime.engines.local.train"


def gpus_used(recipe: Recipe) -> int:
    if recipe.local.device == "auto":
        return min(recipe.gpus.train, gpu_count())
    return recipe.gpus.train if recipe.local.device == "cuda" else 0


def problems(recipe: Recipe) -> list[str]:
    found = [f"slime.{flag} is a flag for slime, which the local engine would ignore." for flag in recipe.slime]
    if recipe.ray.address:
        found.append("ray.address is set, but the local engine does not use Ray.")
    if recipe.train.asynchronous:
        found.append("train.asynchronous needs engine=slime: the local engine generates and trains with one model.")
    if recipe.train.importance_correction:
        found.append(
            "train.importance_correction needs engine=slime: the local engine samples from the very model that it "
            "trains, so there is no gap to correct."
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
        trainer = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}", *trainer]
    env = {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_PROJECT": recipe.run.wandb_project}
    env["WANDB_DIR"] = str(recipe.run_dir)
    if not gpus:
        env["CUDA_VISIBLE_DEVICES"] = ""
    weights = f"LoRA adapters of rank {recipe.local.lora_rank}" if recipe.local.lora_rank else "every weight"
    note = f"TRL trains {weights} on {f'{gpus} GPU(s)' if gpus else 'the CPU'}."
    return Plan(argv=[python, "-P", *trainer], env=env | recipe.env, run_dir=str(recipe.run_dir), notes=[note])
