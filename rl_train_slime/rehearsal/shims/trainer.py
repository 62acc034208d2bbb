"""Small patches to Megatron and slime."""

from typing import Any
from unittest import mock

from rl_train_slime.rehearsal.shims.torch_on_cpu import nothing

HOPPER = 9


def claim_a_recent_gpu(utils: Any) -> None:
    utils.get_device_arch_version = lambda: HOPPER


def use_the_cpu_generator(random: Any) -> None:
    random._set_cuda_rng_state = random.torch.cuda.set_rng_state


def keep_plain_process_groups(module: Any) -> None:
    """slime's reloadable groups serve only offloading, and lack collectives that this torch calls."""
    module.monkey_patch_torch_dist = nothing
    module.register_default_process_group = nothing  # Rebuilding the default group would end the plain ones.


def preload_no_memory_saver(actor_group: Any) -> None:
    """A trainer that offloads, as PPO's must, is started with a library that takes over CUDA's allocator."""
    start = actor_group.RayTrainGroup._allocate_gpus_for_actor

    def start_without_it(group: Any, *args: Any) -> None:
        with mock.patch.object(group.args, "offload_train", False):
            start(group, *args)

    actor_group.RayTrainGroup._allocate_gpus_for_actor = start_without_it


def register_cpu_accelerator(accelerators: Any) -> None:
    """After v0.3.1 slime picks a device through this registry. Ours is its CUDA one, with CUDA redirected."""
    members = {
        "name": "cpu",
        "device_type": "cpu",
        "communication_backend_name": "gloo",
        "is_available": lambda self: True,
        "device_name": lambda self, index=None: "cpu",
        "current_device": lambda self: self.device(),
        "supports": lambda self, capability: capability in ("bf16", "strict_fp32_logits"),
    }
    accelerator = type("CpuAccelerator", (accelerators.CUDAAccelerator,), members)
    accelerators.register_accelerator("cpu", accelerator, communication_backends=("gloo",))
