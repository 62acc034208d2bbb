"""What sets each supported family apart, beyond the sizes in its config.json."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    model_type: str
    name: str
    qkv_bias: bool | None
    """None where config.json's `attention_bias` decides. Elsewhere that setting biases the output too."""
    norm_epsilon: float
    """What transformers assumes where config.json is silent, as are the next two."""
    head_dim: int | None = None
    rotary_share: float = 1.0
    qk_norm: bool = False
    post_norms: bool = False
    interleaved_rotary: bool = False
    joined_gate: bool = False
    """Whether Hugging Face stores the gate and up projections as one tensor."""


FAMILIES = {
    family.model_type: family
    for family in (
        Family(
            "glm4",
            "GLM-4",
            None,
            1.5625e-7,
            128,
            rotary_share=0.5,
            post_norms=True,
            interleaved_rotary=True,
            joined_gate=True,
        ),
        Family("qwen3", "Qwen3", False, 1e-6, 128, qk_norm=True),
        Family("qwen2", "Qwen2", True, 1e-6),
        Family("llama", "Llama", False, 1e-6),
    )
}
