"""The learning rate over a run. transformers has no schedule that warms up from 0 and ends above it."""

import math

from rl_train_slime.recipes import Recipe


def share_of_rate(recipe: Recipe, optimizer_steps_done: int) -> float:
    train = recipe.train
    done = optimizer_steps_done / train.optimizer_steps
    if done < train.warmup_steps:
        return done / train.warmup_steps
    length = train.decay_steps or max(1, recipe.steps - train.warmup_steps)
    progress = min(1.0, max(0.0, 1 - (recipe.steps - done) / length))
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return train.final_lr_share + (1 - train.final_lr_share) * left[train.lr_schedule]
