"""Is there room for the reward model beside the run? Is a server that is already running the right one?"""

import os
from pathlib import Path

import httpx
import psutil

from rl_train_slime.engines.local.plan import gpus_used
from rl_train_slime.engines.machine import gpu_memory, visible_gpus
from rl_train_slime.launch import reward_server
from rl_train_slime.launch.machine_checks import GB, local_training_bytes, parameter_count
from rl_train_slime.models.reward_model import PATH_VARIABLE, longest_input
from rl_train_slime.models.source import ModelSource, describe_missing
from rl_train_slime.recipes import Recipe
from rl_train_slime.servers.settings import ModelSettings

PROCESS_BYTES = GB  # The CUDA context, or Python with torch.
# What Megatron keeps for a parameter: bf16 weights and fp32 gradients, and Adam's state, which its ranks share out.
MEGATRON_BYTES, SHARDED_ADAM_BYTES = 6, 12
HEALTH_SECONDS = 10
REMEDY = "Set gpus.reward to another GPU, lower REWARD_MODEL_MAX_TOKENS, or name a server elsewhere in CODERM_URL."


def problems(recipe: Recipe, policy: ModelSource) -> list[str]:
    if (found := model_problems(recipe)) or not reward_server.is_ours_to_start(recipe):
        return found
    model, gpu = reward_server.model_of(recipe), reward_server.gpu_of(recipe)
    needed = bytes_needed(model, ModelSettings.read(reward_server.environment_of(recipe)), on_gpu=gpu is not None)
    return _cpu_problems(recipe, policy, needed) if gpu is None else _gpu_problems(recipe, policy, gpu, needed)


def model_problems(recipe: Recipe) -> list[str]:
    if not reward_server.is_ours_to_start(recipe):
        return _running_server_problems(recipe)
    model = reward_server.model_of(recipe)
    return [describe_missing(model, missing)] if not model.on_hub and (missing := model.missing_files()) else []


def _running_server_problems(recipe: Recipe) -> list[str]:
    """CodeRM-NT's own server does not say which model it has, and another host's paths cannot be compared."""
    wanted, port = recipe.model.reward, reward_server.local_port(recipe)
    if not (wanted and port):
        return []
    try:
        reply = httpx.get(f"http://127.0.0.1:{port}/health", timeout=HEALTH_SECONDS, trust_env=False)
        served = str(reply.json()["model"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError):
        return []
    if served == wanted or os.path.realpath(served) == os.path.realpath(Path(wanted).expanduser()):
        return []
    return [
        f"The reward server that is running on port {port} has {served!r}, but {PATH_VARIABLE} or model.reward names "
        f"{wanted!r}. Stop that server, or set CODERM_URL=http://localhost:PORT with a free port."
    ]


def bytes_needed(model: ModelSource, settings: ModelSettings, *, on_gpu: bool) -> int:
    """The weights, and what one feed-forward layer holds for the largest batch."""
    tokens = max(longest_input(model.config, settings.max_tokens), settings.batch_tokens or 0)
    a_token = 3 * model.config.get("intermediate_size", 0) + 6 * model.config.get("hidden_size", 0)
    is_bf16 = settings.dtype == "bfloat16" or (on_gpu and settings.dtype == "auto")
    return int((parameter_count(model) + tokens * a_token) * (2 if is_bf16 else 4) + PROCESS_BYTES)


def _cpu_problems(recipe: Recipe, policy: ModelSource, needed: int) -> list[str]:
    training = local_training_bytes(recipe, policy) if recipe.engine == "local" and not gpus_used(recipe) else 0
    if needed + training <= (memory := psutil.virtual_memory().total):
        return []
    return [
        f"On the CPU the reward model takes about {needed / GB:.0f} GB and training {training / GB:.0f} GB, and this "
        f"machine has {memory / GB:.0f} GB. Choose a smaller {PATH_VARIABLE}, or name a server elsewhere in CODERM_URL."
    ]


def _gpu_problems(recipe: Recipe, policy: ModelSource, gpu: int, needed: int) -> list[str]:
    visible = visible_gpus(reward_server.environment_of(recipe))
    if not visible:
        return []  # The run's own need for GPUs is reported.
    if gpu >= len(visible):
        return [f"gpus.reward is {gpu}, and this machine's GPUs are 0 to {len(visible) - 1}. Set it to one of those."]
    if (free := gpu_memory(visible[gpu])) is None:
        return []
    # A colocated trainer and SGLang take turns, so each needs room beside the reward model, but not beside the other.
    takes, trainer = f"The reward model takes about {needed / GB:.0f} GB", _trainer_bytes(recipe, policy, gpu)
    if needed + trainer > free:
        beside = f", beside at least {trainer / GB:.0f} GB for the run" if trainer else ""
        return [f"{takes}{beside}, and GPU {gpu} has {free / GB:.0f} GB free. {REMEDY}"]
    # SGLang takes its share of what it finds free, which is all of it if a dead server is just being restarted.
    largest_share = (free - needed) * 100 // free / 100
    if _generates(recipe, gpu) and (recipe.gpus.memory_share or 1) > largest_share:
        return [
            f"{takes} of the {free / GB:.0f} GB on GPU {gpu}, which it shares with SGLang. "
            f"Set gpus.memory_share to at most {largest_share}, or gpus.reward to another GPU."
        ]
    return []


def _generates(recipe: Recipe, gpu: int) -> bool:
    """slime gives the first GPUs to the trainer, and the next to SGLang."""
    return recipe.engine == "slime" and recipe.gpus.total - recipe.gpus.generating <= gpu < recipe.gpus.total


def _trainer_bytes(recipe: Recipe, policy: ModelSource, gpu: int) -> float:
    """Without activations."""
    if recipe.engine == "local":
        return local_training_bytes(recipe, policy) if gpu < gpus_used(recipe) else 0
    if gpu >= recipe.gpus.train:
        return 0
    splits = recipe.parallel.tp * recipe.parallel.pp
    return parameter_count(policy) * (MEGATRON_BYTES / splits + SHARDED_ADAM_BYTES / recipe.gpus.train)
