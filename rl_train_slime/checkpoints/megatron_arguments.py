"""The model's settings as Megatron stores them with a checkpoint. Most of them change no tensor's shape."""

import math
from collections.abc import Mapping
from typing import Any

from rl_train_slime.models.architecture import Architecture
from rl_train_slime.models.megatron_flags import model_flags

# These say how the others are read, or leave no trace in what the model computes.
NOT_COMPARED = ("spec", "make-vocab-size-divisible-by", "group-query-attention", "use-rotary-position-embeddings")
# These change what a model computes, and no supported family has them.
NEVER_SET = (
    *("window_size", "no_rope_freq", "rotary_seq_len_interpolation_factor", "qk_l2_norm", "apply_layernorm_1p"),
    *("layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm"),
)


def _settings(model: Architecture) -> dict[str, Any]:
    flags = {name: value for name, value in model_flags(model, tp=1).items() if name not in NOT_COMPARED}
    settings = {name.replace("-", "_"): value for name, value in flags.items()}
    settings["add_bias_linear"] = not settings.pop("disable_bias_linear")
    return settings | {
        "layernorm_epsilon": model.norm_epsilon,
        "position_embedding_type": "rope",
        "num_experts": None,
    }


def stored_arguments(model: Architecture, source_folder: str) -> dict[str, Any]:
    """Enough for Megatron's own check of a checkpoint, and for slime's exporter."""
    return _settings(model) | {
        "hf_checkpoint": source_folder,
        "group_query_attention": True,
        "padded_vocab_size": model.vocabulary,
        "q_lora_rank": None,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }


def argument_problems(stored: Mapping[str, Any], model: Architecture) -> list[str]:
    settings = _settings(model)
    if not stored.get("group_query_attention"):
        del settings["num_query_groups"]  # Megatron then ignores it.
    return [
        f"It was made with {name} {stored[name]!r:.40}, where config.json means {value!r}."
        for name, value in settings.items()
        if isinstance(stored.get(name), int | float | str) and not same_setting(stored[name], value)
    ] + [f"It was made with {name}, which config.json cannot express." for name in NEVER_SET if stored.get(name)]


def same_setting(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)  # Some configs have been through a float32.
    return one == other
