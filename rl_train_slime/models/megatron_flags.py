"""Megatron's description of a model, derived from its config.json and never typed by hand."""

import math

from rl_train_slime.models.architecture import Architecture

ModelFlag = bool | int | float | str | list[int | float | str]
MEGATRON_VOCABULARY_MULTIPLE = 128


def model_flags(model: Architecture, tp: int) -> dict[str, ModelFlag]:
    """False marks a flag that this model must not get."""
    family = model.family
    return {
        "spec": ["slime_plugins.models.glm4", "get_glm_spec"] if family.post_norms else False,
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.feed_forward,
        "num-attention-heads": model.heads,
        "group-query-attention": True,
        "num-query-groups": model.kv_heads,
        "kv-channels": model.head_dim,
        "swiglu": True,
        "disable-bias-linear": True,
        "add-qkv-bias": model.qkv_bias,
        "normalization": "RMSNorm",
        "norm-epsilon": model.norm_epsilon,
        "qk-layernorm": family.qk_norm,
        "post-self-attn-layernorm": family.post_norms,
        "post-mlp-layernorm": family.post_norms,
        "use-rotary-position-embeddings": True,
        "rotary-base": model.rotary_base,
        "rotary-percent": model.rotary_share,
        "rotary-interleaved": family.interleaved_rotary,
        "use-rope-scaling": model.llama3_scaling,
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
        "vocab-size": model.vocabulary,
        # Padding rows would take probability in training that they never have in SGLang.
        "make-vocab-size-divisible-by": math.gcd(MEGATRON_VOCABULARY_MULTIPLE, model.vocabulary // tp),
    }
