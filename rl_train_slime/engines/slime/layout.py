"""Check that the GPUs, the parallel sizes, the batch and the model fit each other."""

import math

from rl_train_slime.models.architecture import Architecture
from rl_train_slime.recipes import Recipe

# Each names one machine, and a recipe's variables go to all of them.
ADDRESS_VARIABLES = ("SLIME_HOST_IP", "SGLANG_HOST_IP")


def placed_gpus(recipe: Recipe) -> int:
    """Those that the nodes share. slime asks Ray for none for engines that are already running."""
    is_external = recipe.gpus.nodes > 1 and "rollout-external-engine-addrs" in recipe.slime
    return recipe.gpus.train if is_external else recipe.gpus.total


def gpus_per_node(recipe: Recipe) -> int:
    return math.ceil(placed_gpus(recipe) / recipe.gpus.nodes)


def gpu_problems(recipe: Recipe) -> list[str]:
    gpus, parallel = recipe.gpus, recipe.parallel
    problems = []
    replica = parallel.tp * parallel.pp * parallel.cp
    per_optimizer_step = recipe.answers_per_step // recipe.train.optimizer_steps
    if gpus.train % replica:
        problems.append(
            f"gpus.train ({gpus.train}) must be a multiple of parallel.tp x parallel.pp x parallel.cp "
            f"({parallel.tp} x {parallel.pp} x {parallel.cp} = {replica})."
        )
    elif per_optimizer_step % (replicas := gpus.train // replica):
        problems.append(
            f"An optimizer step's {per_optimizer_step} answers cannot be shared equally by {replicas} data-parallel "
            "replicas. Change rollout.prompts, rollout.samples or train.optimizer_steps."
        )
    if gpus.generating % gpus.per_engine:
        problems.append(f"gpus.per_engine ({gpus.per_engine}) must divide the {gpus.generating} GPUs that generate.")
    return problems + node_problems(recipe)


def node_problems(recipe: Recipe) -> list[str]:
    """slime lines up the GPUs node by node, and gives the first to the trainer and the rest to the engines."""
    gpus, placed, per_node = recipe.gpus, placed_gpus(recipe), gpus_per_node(recipe)
    if gpus.nodes == 1:
        return []
    problems = [
        f"env.{name} would give every node the same address. Export it on each node before Ray starts."
        for name in ADDRESS_VARIABLES
        if name in recipe.env
    ]
    generating = placed if gpus.colocate else placed - gpus.train
    if placed % gpus.nodes:
        keys = "gpus.train" if placed == gpus.train else "gpus.train + gpus.rollout"
        problems.append(
            f"gpus.nodes ({gpus.nodes}) must divide the run's {placed} GPUs ({keys}, which count all the nodes). "
            "slime takes every node to have the same number."
        )
    elif generating > per_node and generating % per_node:
        problems.append(
            f"gpus.rollout ({generating}) must fit on one node of {per_node} GPUs, or fill whole nodes. "
            "slime would give some engines the address and ports of another node."
        )
    elif generating > per_node and per_node % gpus.per_engine and gpus.per_engine % per_node:
        problems.append(
            f"gpus.per_engine ({gpus.per_engine}) must divide a node's {per_node} GPUs, or be a multiple of them. "
            "slime would start an engine on GPUs that its node does not have."
        )
    return problems


def model_problems(recipe: Recipe, model: Architecture) -> list[str]:
    tp, pp, per_engine = recipe.parallel.tp, recipe.parallel.pp, recipe.gpus.per_engine
    divisions = [
        ("parallel.tp", tp, model.heads, "attention heads"),
        ("parallel.tp", tp, model.kv_heads, "key-value heads"),
        ("parallel.tp", tp, model.feed_forward, "feed-forward units"),
        ("parallel.tp", tp, model.vocabulary, "vocabulary entries"),
        ("parallel.pp", pp, _evenly_split_layers(recipe, model), "layers"),
        ("gpus.per_engine", per_engine, model.heads, "attention heads"),
    ]
    problems = [
        f"{key} ({parts}) must divide the model's {total} {what}."
        for key, parts, total, what in divisions
        if total % parts
    ]
    # SGLang copies key-value heads when an engine has more GPUs than the model has heads.
    if model.kv_heads % per_engine and per_engine % model.kv_heads:
        problems.append(f"gpus.per_engine ({per_engine}) does not fit the model's {model.kv_heads} key-value heads.")
    if model.context and recipe.rollout.max_tokens >= model.context:
        problems.append(
            f"rollout.max_tokens ({recipe.rollout.max_tokens}) leaves no room for a prompt "
            f"in the model's context of {model.context} tokens."
        )
    return problems


def _evenly_split_layers(recipe: Recipe, model: Architecture) -> int:
    """The layers to split evenly. Where users size the stages themselves, Megatron checks them."""
    uneven = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers", "pipeline-model-parallel-layout")
    return 0 if any(flag in recipe.slime for flag in uneven) else model.layers
