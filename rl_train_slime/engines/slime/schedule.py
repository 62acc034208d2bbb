"""The learning rate in Megatron's terms, which counts optimizer steps where a recipe counts rollouts."""

from rl_train_slime.engines.slime.flag_table import Flag
from rl_train_slime.recipes import Recipe


def schedule_flags(recipe: Recipe) -> dict[str, Flag]:
    """A key at its default adds no flag, so that users may still pass their own."""
    train = recipe.train
    flags = {"lr": Flag(train.lr, "train.lr"), "lr-decay-style": Flag(train.lr_schedule, "train.lr_schedule")}
    if train.warmup_steps:
        warmup = train.warmup_steps * train.optimizer_steps
        flags["lr-warmup-iters"] = Flag(warmup, "train.warmup_steps")
        if train.warmup_steps >= recipe.steps:
            flags["lr-decay-iters"] = Flag(warmup + 1, "train.warmup_steps")  # Megatron asserts that it is the longer.
    if train.final_lr_share:
        flags["min-lr"] = Flag(train.lr * train.final_lr_share, "train.final_lr_share")
    if train.decay_steps and train.lr_schedule != "constant":
        flags["lr-decay-style"] = Flag("WSD", "train.lr_schedule")  # Warm up, stay, decay.
        flags["lr-wsd-decay-style"] = Flag(train.lr_schedule, "train.lr_schedule")
        flags["lr-wsd-decay-iters"] = Flag(train.decay_steps * train.optimizer_steps, "train.decay_steps")
    return flags
