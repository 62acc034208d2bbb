"""Every name that we use in slime, Megatron or SGLang outside their documented hooks.

Each has the places where some version keeps it. `compatibility` looks for them before a launch.
"""

import contextlib
import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Internal:
    purpose: str
    places: tuple[str, ...]
    """Each is `module:name.name`. A name after a function's is one of its parameters."""

    def load(self) -> Any:
        for place in self.places[:-1]:
            with contextlib.suppress(ImportError, AttributeError):
                return pkgutil.resolve_name(place)
        return pkgutil.resolve_name(self.places[-1])

    @property
    def module(self) -> str:
        return self.places[0].partition(":")[0]

    def replace(self, value: Any) -> None:
        """For a name that has one place."""
        [place] = self.places
        *owners, name = place.partition(":")[2].split(".")
        setattr(pkgutil.resolve_name(f"{self.module}:{'.'.join(owners)}"), name, value)


# slime has no hook after an optimizer step.
TRAINER_LOG = Internal("records each step", ("slime.backends.megatron_utils.model:logging_utils.log",))
DEFAULT_ROLLOUT = Internal("generates the rollouts", ("slime.rollout.sglang_rollout:generate_rollout",))
WEIGHT_BACKUPS = Internal(
    "gives SGLang the policy, and not the reference model, when the run resumes",
    ("slime.utils.tensor_backper:_TensorBackuperNormal", "slime.utils.tensor_backper:TensorBackuper"),
)
HF_LOADERS = Internal(
    "starts PPO's critic from Hugging Face weights", ("slime.backends.megatron_utils.hf_to_megatron:_LOADERS",)
)
HOST_INFO = Internal("tells a node's address", ("slime.utils.http_utils:get_host_info",))

# These are never called. They show that the code around them can do what a recipe asks.
SAFE_OFFLOADING = Internal(
    "keeps a trainer of more than two pipeline stages from hanging when it offloads",
    ("slime.utils.reloadable_process_group:ReloadableProcessGroup.invalidate_process_groups",),
)
MEGATRON_PATCH = Internal(
    "comes with slime's patch to Megatron-LM",
    (
        "megatron.core.models.gpt.gpt_model:GPTModel.forward.mtp_kwargs",
        "megatron.core.transformer.transformer_config:TransformerConfig.post_self_attn_layernorm",
    ),
)
POST_NORMS = Internal(
    "gives GLM-4 its norms after attention and the MLP",
    (
        "megatron.core.transformer.transformer_layer:TransformerLayerSubmodules.post_self_attn_layernorm",
        "slime_plugins.models.glm4:GLMTransformerLayer",
    ),
)
TOP_P_TOKENS = Internal(
    "tells the trainer which tokens top-p kept", ("sglang.srt.layers.utils.logprob:get_top_p_token_ids_from_probs",)
)

# Only a rehearsal uses these.
TRAINER_START = Internal(
    "lets a rehearsal offload without a GPU", ("slime.ray.actor_group:RayTrainGroup._allocate_gpus_for_actor",)
)
EXTERNAL_SERVER = Internal(
    "connects slime to a rehearsal's SGLang", ("slime.backends.sglang_utils.external:ExternalRolloutServer",)
)
GROUP_RELOADING = Internal(
    "a rehearsal turns off, since it needs NCCL", ("slime.utils.reloadable_process_group:monkey_patch_torch_dist",)
)
WORLD_RELOADING = Internal(
    "a rehearsal turns off, since it needs NCCL",
    ("slime.utils.reloadable_process_group:register_default_process_group",),
)
ACCELERATORS = Internal("lets a rehearsal add the CPU as a device", ("slime.utils.accelerator:register_accelerator",))
CUDA_ACCELERATOR = Internal("a rehearsal's device is made from", ("slime.utils.accelerator:CUDAAccelerator",))
