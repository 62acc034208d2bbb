"""A recipe in TRL's terms."""

import os
from typing import Any

from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir

VLLM_MEMORY_SHARE = 0.5


def grpo_settings(recipe: Recipe, run: RunDir, *, processes: int, on_gpu: bool, bf16: bool) -> dict[str, Any]:
    """Arguments of `trl.GRPOConfig`. TRL counts optimizer steps where a recipe counts rollouts."""
    train = recipe.train
    per_process = recipe.answers_per_step // train.optimizer_steps // processes
    micro_batch = max(size for size in range(1, recipe.local.micro_batch + 1) if per_process % size == 0)
    return {
        "output_dir": str(run.checkpoints),
        "run_name": run.path.name,
        "seed": recipe.run.seed,
        "max_steps": recipe.steps * train.optimizer_steps,
        # The session asks for each save, since a resumed trainer would keep its first launch's interval.
        "save_strategy": "no",
        "generation_batch_size": recipe.answers_per_step,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": per_process // micro_batch,
        "num_generations": recipe.rollout.samples,
        "max_completion_length": recipe.rollout.max_tokens,
        "temperature": recipe.rollout.temperature,
        "top_p": recipe.rollout.top_p,
        "loss_type": "dapo" if train.token_loss else "grpo",
        "importance_sampling_level": "sequence" if train.algorithm == "gspo" else "token",
        "epsilon": train.clip_low,
        "epsilon_high": train.clip_high,
        "beta": train.kl_coef,
        "entropy_coef": train.entropy_coef,
        "learning_rate": train.lr,
        "weight_decay": train.weight_decay,
        "adam_beta1": train.adam_beta1,
        "adam_beta2": train.adam_beta2,
        "disable_dropout": True,
        # Weights stay in fp32 even under bf16 arithmetic, where updates of 1e-6 would round to nothing.
        "model_init_kwargs": {"dtype": "float32", "device_map": None},
        "use_cpu": not on_gpu,
        "bf16": bf16,
        # It is on by default, under another name in the transformers that vLLM needs.
        **({} if on_gpu else {"activation_checkpointing": False}),
        # The default pads prompts to 128 tokens for the sake of GPU kernels, which doubles a CPU step.
        "pad_to_multiple_of": "auto" if on_gpu else None,
        "dataloader_pin_memory": False,
        "logging_steps": 1,
        "disable_tqdm": True,
        "report_to": "wandb" if os.environ.get("WANDB_API_KEY") else "none",
    }


def vllm_settings(recipe: Recipe, longest_prompt: int) -> dict[str, Any]:
    """vLLM shares each trainer's GPU, and gives its memory back while that trains."""
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_enable_sleep_mode": True,
        "vllm_gpu_memory_utilization": recipe.gpus.memory_share or VLLM_MEMORY_SHARE,
        # By default it wants room for the model's whole context, which may not fit.
        "vllm_max_model_length": longest_prompt + recipe.rollout.max_tokens,
        "vllm_importance_sampling_correction": False,
    }


def sharding_settings() -> dict[str, Any]:
    """Checkpoints are written whole, so that they load in transformers and on another number of GPUs."""
    return {
        "fsdp": True,
        "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"},
        # Or each GPU would keep a whole gradient until a step's last micro-batch.
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
    }
